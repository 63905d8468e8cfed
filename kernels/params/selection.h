// Which keys each query of DeepSeek's sparse attention may use, and where they lie.
#pragma once

#include "kernels/base.h"

namespace foveate {

// An int32 or int64 tensor [batch][query], or one number for all.
struct PerQuery {
  static constexpr i64 kFar = i64{1} << 40;  // Beyond any length, yet safe to add to.
  i64 otherwise = 0;
  const void* data = nullptr;
  i64 strides[2] = {};
  bool wide = false;

  // Held within kFar of 0.
  FOVEATE_INLINE i64 of(int batch, int query) const {
    const i64 offset = batch * strides[0] + query * strides[1];
    i64 value = otherwise;
    if (data != nullptr) {
      value = wide ? static_cast<const i64*>(data)[offset] : static_cast<const int*>(data)[offset];
    }
    return greater(lesser(value, kFar), -kFar);
  }

  // The value plus `extra`, held within [0, most].
  FOVEATE_INLINE int at(int batch, int query, int most, i64 extra = 0) const {
    return static_cast<int>(lesser<i64>(greater<i64>(of(batch, query) + extra, 0), most));
  }
};

// The keys that causality allows. Without it, the offset is kFar.
struct Horizon {
  PerQuery offset;
  int keys;

  FOVEATE_INLINE int end(int batch, int query) const {
    return offset.at(batch, query, keys, i64{query} + 1);
  }
};

struct SlotList {
  const int* indices;
  i64 stride;
  int length, horizon;

  // The slot's key, or -1 if it does not count.
  FOVEATE_INLINE int key(u32 slot) const {
    const int index = slot < static_cast<u32>(length) ? indices[slot * stride] : -1;
    return static_cast<u32>(index) < static_cast<u32>(horizon) ? index : -1;
  }
};

struct Selection {
  const int* indices;  // [batch][query][group][slot]
  i64 strides[4];
  int slots;
  PerQuery lengths;
  Horizon horizon;

  FOVEATE_INLINE SlotList of(int batch, int query, int group) const {
    return {indices + batch * strides[0] + query * strides[1] + group * strides[2], strides[3],
            lengths.at(batch, query, slots), horizon.end(batch, query)};
  }
};

// Strides are in bytes. A paged cache may leave a gap after each page.
struct KeyRows {
  const u8* data;
  i64 batch_stride, key_stride, group_stride;
  i64 page_gap;
  u32 page_size;

  FOVEATE_INLINE const u8* first(int batch, int group) const {
    return data + batch * batch_stride + group * group_stride;
  }
  FOVEATE_INLINE i64 offset(u32 key) const {
    return key * key_stride + (page_gap == 0 ? 0 : key / page_size * page_gap);
  }
};

}  // namespace foveate
