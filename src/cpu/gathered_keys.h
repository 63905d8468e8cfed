// One task of a gather: a query, one group of its heads, and its keys a tile at a time.
#pragma once

#include "src/cpu/head_lanes.h"
#include "src/plan/sparse_backend.h"

namespace foveate::cpu {

class GatherTask {
 public:
  GatherTask(const VectorKernels& kernels, const Gather& call) : kernels_(kernels), call_(call) {}

  int batch = 0, query = 0, group = 0, first_head = 0;
  i64 first_row = 0;  // Among all batches, queries and heads.
  int count = 0, slots[kTileKeys] = {}, keys[kTileKeys] = {};  // Of the current tile.

  void begin_task(i64 task) {
    group = static_cast<int>(task % call_.groups);
    query = static_cast<int>(task / call_.groups % call_.q.sizes[1]);
    batch = static_cast<int>(task / call_.groups / call_.q.sizes[1]);
    first_head = group * call_.heads_per_group();
    first_row = task * call_.heads_per_group();
    list_ = call_.selection.of(batch, query, group);
    next_slot_ = 0;
  }

  // Takes the next slots that count. Returns false if there are none.
  bool take_slots() {
    for (count = 0; count < kTileKeys && next_slot_ < list_.length; ++next_slot_) {
      slots[count] = next_slot_;
      keys[count] = list_.key(next_slot_);
      count += keys[count] >= 0 ? 1 : 0;
    }
    return count > 0;
  }

  const u8* row(int index) const {
    return call_.keys.first(batch, group) + call_.keys.offset(keys[index]);
  }

  template <class Visit>
  void for_each_block(Visit visit) const {
    cpu::for_each_block(kernels_, call_.heads_per_group(), visit);
  }

 protected:
  const VectorKernels& kernels_;
  const Gather& call_;

 private:
  SlotList list_{};
  int next_slot_ = 0;
};

// With its heads and keys in fp32.
class GatheredKeys : public GatherTask {
 public:
  GatheredKeys(const VectorKernels& kernels, const Gather& call)
      : GatherTask(kernels, call),
        query_(kernels, call.heads_per_group(), call.columns()),
        rows_(i64{kTileKeys} * call.columns()) {}

  void begin(i64 task) {
    begin_task(task);
    query_.read(call_.q, batch, query, first_head);
  }

  bool next_tile() {
    if (!take_slots()) return false;
    const int columns = call_.columns();
    for (int i = 0; i < count; ++i) {
      if (call_.format == RowFormat::kMlaFp8) {
        kernels_.dequantize(&rows_[i * columns], *reinterpret_cast<const QuantizedRow*>(row(i)));
      } else {
        kernels_.widen(&rows_[i * columns], row(i), call_.q.dtype, 1, columns, 0, 1);
      }
    }
    return true;
  }

  void multiply(HeadBlock block, float* to) const { multiply(query_, block, to); }
  void multiply(const HeadLanes& heads, HeadBlock block, float* to) const {
    heads.multiply(block, rows_.data(), call_.columns(), count, to);
  }
  void accumulate(HeadLanes& to, HeadBlock block, const float* carry, const float* weights) const {
    to.accumulate(block, carry, rows_.data(), call_.columns(), count, weights);
  }

 private:
  HeadLanes query_;
  Buffer<float> rows_;
};

// One value for each head, and zeros up to whole vectors.
inline Buffer<float> lanes_for_heads(int heads) {
  Buffer<float> lanes(round_up(heads, kTileQueries));
  std::fill_n(lanes.data(), round_up(heads, kTileQueries), 0);
  return lanes;
}

}  // namespace foveate::cpu
