// One task of a gather: a query, one group of its heads, and its keys a tile at a time in fp32.
#pragma once

#include "src/cpu/head_lanes.h"
#include "src/plan/sparse_backend.h"

namespace foveate::cpu {

class GatheredKeys {
 public:
  GatheredKeys(const VectorKernels& kernels, const Gather& call)
      : kernels_(kernels),
        call_(call),
        query_(kernels, call.heads_per_group(), call.columns()),
        rows_(i64{kTileKeys} * call.columns()) {}

  int batch = 0, query = 0, group = 0, first_head = 0;
  i64 first_row = 0;  // Among all batches, queries and heads.
  int count = 0, slots[kTileKeys] = {}, keys[kTileKeys] = {};  // Of the current tile.

  void begin(i64 task) {
    group = static_cast<int>(task % call_.groups);
    query = static_cast<int>(task / call_.groups % call_.q.sizes[1]);
    batch = static_cast<int>(task / call_.groups / call_.q.sizes[1]);
    first_head = group * call_.heads_per_group();
    first_row = task * call_.heads_per_group();
    query_.read(call_.q, batch, query, first_head);
    list_ = call_.selection.of(batch, query, group);
    next_slot_ = 0;
  }

  // Takes the next slots that count. Returns false if there are none.
  bool next_tile() {
    for (count = 0; count < kTileKeys && next_slot_ < list_.length; ++next_slot_) {
      slots[count] = next_slot_;
      keys[count] = list_.key(next_slot_);
      count += keys[count] >= 0 ? 1 : 0;
    }
    const int columns = call_.columns();
    for (int i = 0; i < count; ++i) {
      const u8* row = call_.keys.first(batch, group) + call_.keys.offset(keys[i]);
      if (call_.quantized) {
        kernels_.dequantize(&rows_[i * columns], *reinterpret_cast<const QuantizedRow*>(row));
      } else {
        kernels_.widen(&rows_[i * columns], row, call_.q.dtype, 1, columns, 0, 1);
      }
    }
    return count > 0;
  }

  template <class Visit>
  void for_each_block(Visit visit) const {
    cpu::for_each_block(kernels_, call_.heads_per_group(), visit);
  }

  void multiply(HeadBlock block, float* to) const { multiply(query_, block, to); }
  void multiply(const HeadLanes& heads, HeadBlock block, float* to) const {
    heads.multiply(block, rows_.data(), call_.columns(), count, to);
  }
  void accumulate(HeadLanes& to, HeadBlock block, const float* carry, const float* weights) const {
    to.accumulate(block, carry, rows_.data(), call_.columns(), count, weights);
  }

 private:
  const VectorKernels& kernels_;
  const Gather& call_;
  HeadLanes query_;
  Buffer<float> rows_;
  SlotList list_{};
  int next_slot_ = 0;
};

// One value for each head, and zeros up to whole vectors.
inline Buffer<float> lanes_for_heads(int heads) {
  Buffer<float> lanes(round_up(heads, kTileQueries));
  std::fill_n(lanes.data(), round_up(heads, kTileQueries), 0);
  return lanes;
}

}  // namespace foveate::cpu
