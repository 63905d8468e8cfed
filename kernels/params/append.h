// The arguments of `append_to_cache`. Strides count elements.
#pragma once

#include "kernels/params/cache_scale.h"
#include "kernels/params/mla_cache.h"

namespace foveate {

// The keys, or the values.
struct AppendedRows {
  static constexpr int kChunk = 8;  // The columns that a thread takes.

  const void* from;
  void* to;
  i64 from_strides[3];  // [token][head][column]
  i64 to_strides[4];    // [page][row][head][column]
  int columns;
  bool in_vectors;  // Every chunk is whole, dense and aligned to its size, in both tensors.

  FOVEATE_INLINE int chunks() const { return ceil_div(columns, kChunk); }
};

template <class Stored, class Element>
FOVEATE_INLINE Stored to_cache(Element value, float scale) {
  if constexpr (kSame<Stored, Float8E4M3>) {
    return encode_e4m3(decode(value) / scale);
  } else {
    return value;
  }
}

struct AppendParams {
  static constexpr int kThreads = 128;
  static constexpr i64 kSkipped = -1;

  AppendedRows keys, values;
  CacheScales scales;
  const void* slots;
  i64 slot_stride, capacity;
  int tokens, page_size;
  bool wide_slots;  // int64, not int32.
  Alarm alarm;

  FOVEATE_INLINE i64 chunks_per_token() const {
    return i64{scales.key_heads} * (keys.chunks() + values.chunks());
  }

  // A slot out of range is skipped too.
  FOVEATE_INLINE i64 slot_of(i64 token, bool reports) const {
    const i64 slot = wide_slots ? static_cast<const i64*>(slots)[token * slot_stride]
                                : static_cast<const int*>(slots)[token * slot_stride];
    if (slot >= kSkipped && slot < capacity) return slot;
    if (reports) alarm.raise(Fault::kSlot, token, 0, slot);
    return kSkipped;
  }

  template <class Element>
  FOVEATE_INLINE static const Element* source(const AppendedRows& rows, i64 token, int head) {
    return static_cast<const Element*>(rows.from) + token * rows.from_strides[0] +
           head * rows.from_strides[1];
  }
  template <class Stored>
  FOVEATE_INLINE Stored* target(const AppendedRows& rows, i64 slot, int head) const {
    return static_cast<Stored*>(rows.to) + slot / page_size * rows.to_strides[0] +
           slot % page_size * rows.to_strides[1] + head * rows.to_strides[2];
  }
};

}  // namespace foveate
