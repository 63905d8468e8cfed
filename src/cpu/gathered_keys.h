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
    if (call_.selected) {
      blocks_ = call_.selected->of(batch, query, group);
    } else if (const auto& dense = call_.dense) {
      dense->requests.check(batch, dense->alarm);
      pages_ = {&*dense, batch, 0,
                std::max(dense->seen_by(dense->requests.whole(batch), query), 0)};
    } else if (call_.second) {
      lists_ = TwoLists::of(call_.selection, *call_.second, batch, query);
    } else {
      list_ = call_.selection.of(batch, query, group);
    }
    next_slot_ = 0;
  }

  // Takes the next slots that count. Returns false if there are none.
  bool take_slots() {
    if (call_.selected) return take_from(blocks_);
    if (call_.dense) return take_from(pages_);
    return call_.second ? take_from(lists_) : take_from(list_);
  }

  ListedRow listed_row(int index) const {
    const int key = keys[index], in_first = call_.selection.horizon.keys;
    return call_.second && key >= in_first
               ? ListedRow::of(call_.second->keys, batch, group, key - in_first)
               : ListedRow::of(call_.keys, batch, group, key);
  }

  const u8* row(int index, bool of_values = false) const {
    const auto& selected = call_.selected;
    if (!selected) return listed_row(index).data;
    return selected->row(of_values ? selected->values : selected->keys, batch,
                         selected->key_head(group), keys[index]);
  }

  // Among the rows of the keys' gradients.
  i64 number_of(int key) const {
    if (call_.selected) {
      return call_.selected->row_number(call_.selected->stream(batch, group), key);
    }
    return (i64{batch} * call_.selection.horizon.keys + key) * call_.groups + group;
  }

  // A head's place in lse and its kin.
  i64 statistic_of(int head_in_task) const {
    if (!call_.selected) return first_row + head_in_task;
    return (batch * call_.q.sizes[2] + first_head + head_in_task) * call_.q.sizes[1] + query;
  }

  template <class Visit>
  void for_each_block(Visit visit) const {
    cpu::for_each_block(kernels_, call_.heads_per_group(), visit);
  }

 protected:
  const VectorKernels& kernels_;
  const Gather& call_;

 private:
  template <class List>
  bool take_from(const List& list) {
    for (count = 0; count < kTileKeys && next_slot_ < list.length; ++next_slot_) {
      slots[count] = next_slot_;
      keys[count] = list.key(next_slot_);
      count += keys[count] >= 0 ? 1 : 0;
    }
    return count > 0;
  }

  SlotList list_{};
  BlockSlots blocks_{};
  TwoLists lists_{};
  PageSlots pages_{};
  int next_slot_ = 0;
};

// With its heads and keys in fp32.
class GatheredKeys : public GatherTask {
 public:
  GatheredKeys(const VectorKernels& kernels, const Gather& call)
      : GatherTask(kernels, call),
        query_(kernels, call.heads_per_group(), call.columns()),
        rows_(i64{kTileKeys} * call.columns()),
        value_rows_(call.own_values ? i64{kTileKeys} * call.value_columns : 0) {}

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
      } else if (call_.format == RowFormat::kV4Fp8) {
        expand(&rows_[i * columns], listed_row(i));
      } else {
        kernels_.widen(&rows_[i * columns], row(i), call_.q.dtype, 1, columns, 0, 1);
      }
      if (call_.own_values) {
        kernels_.widen(&value_rows_[i * call_.value_columns], row(i, true), call_.q.dtype, 1,
                       call_.value_columns, 0, 1);
      }
    }
    return true;
  }

  void multiply(HeadBlock block, float* to) const {
    query_.multiply(block, rows_.data(), call_.columns(), count, to);
  }
  void multiply_values(const HeadLanes& heads, HeadBlock block, float* to) const {
    heads.multiply(block, values(), value_stride(), count, to);
  }
  void accumulate(HeadLanes& to, HeadBlock block, const float* carry, const float* weights) const {
    to.accumulate(block, carry, rows_.data(), call_.columns(), count, weights);
  }
  void accumulate_values(HeadLanes& to, HeadBlock block, const float* carry,
                         const float* weights) const {
    to.accumulate(block, carry, values(), value_stride(), count, weights);
  }

 private:
  void expand(float* to, ListedRow from) const {
    const auto& stored = *reinterpret_cast<const V4Row*>(from.data);
    constexpr int kLatent = V4Row::kTiles * V4Row::kTileSize;
    kernels_.widen(to, stored.latent, DType::kFloat8E4M3, 1, kLatent, 0, 1);
    kernels_.widen(to + kLatent, stored.rotary, DType::kBFloat16, 1, kRotarySize, 0, 1);
    for (int tile = 0; tile < V4Row::kTiles; ++tile, to += V4Row::kTileSize) {
      const float scale = decode_e8m0(from.data[from.scales_offset + tile]);
      for (int i = 0; i < V4Row::kTileSize; ++i) to[i] *= scale;
    }
  }

  const float* values() const { return (call_.own_values ? value_rows_ : rows_).data(); }
  int value_stride() const { return call_.own_values ? call_.value_columns : call_.columns(); }

  HeadLanes query_;
  Buffer<float> rows_, value_rows_;
};

// One value for each head, and zeros up to whole vectors.
inline Buffer<float> lanes_for_heads(int heads) {
  Buffer<float> lanes(round_up(heads, kTileQueries));
  std::fill_n(lanes.data(), round_up(heads, kTileQueries), 0);
  return lanes;
}

}  // namespace foveate::cpu
