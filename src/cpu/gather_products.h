// A gather's two matmuls and the softmax between them: in fp32, or on pairs of bf16.
#pragma once

#include <vector>

#include "src/cpu/gathered_keys.h"
#include "src/cpu/pair_tiles.h"

namespace foveate::cpu {

class WideGather : public GatheredKeys {
 public:
  WideGather(const VectorKernels& kernels, const Gather& call, const SparseResults& results)
      : GatheredKeys(kernels, call),
        results_(results),
        out_(kernels, call.heads_per_group(), call.value_columns) {}

  void start(i64 task) {
    begin(task);
    out_.clear();
  }

  void absorb(HeadBlock block, float* scores, float scale, SoftmaxState& state) {
    kernels_.softmax(scores, nullptr, count, block.width, scale, state);
    if (results_.out != nullptr) accumulate_values(out_, block, state.rescale, scores);
  }

  void write(HeadBlock block, const float* factors) const {
    for (int lane = 0; lane < block.heads; ++lane) {
      out_.write(block, lane, factors[lane], results_.out, call_.q.dtype,
                 first_row + block.first + lane);
    }
  }

 private:
  const SparseResults& results_;
  HeadLanes out_;
};

class PairGather : public GatherTask {
 public:
  PairGather(const VectorKernels& kernels, const Gather& call, const SparseResults& results)
      : GatherTask(kernels, call),
        results_(results),
        unit_(*kernels.pairs),
        rows_(call.columns()),
        value_rows_(call.own_values ? call.value_columns : 0),
        turner_(*kernels.pairs, call.value_columns) {
    for_each_block([&](HeadBlock) {
      blocks_.push_back({PairLanes(call.columns()), LaneSums(call.value_columns)});
    });
  }

  void start(i64 task) {
    begin_task(task);
    for_each_block([&](HeadBlock block) {
      for (int lane = 0; lane < block.width; ++lane) {
        const int head = first_head + block.first + std::min(lane, block.heads - 1);
        rows_.set(lane, row_of<u16>(call_.q, batch, query, head));
      }
      of(block).query.set(unit_, rows_.row(0), block.width);
      of(block).out.begin(block.width);
    });
  }

  bool next_tile() {
    if (!take_slots()) return false;
    for (int i = 0; i < count; ++i) {
      rows_.set(i, reinterpret_cast<const u16*>(row(i)));
      if (call_.own_values) value_rows_.set(i, reinterpret_cast<const u16*>(row(i, true)));
    }
    const PaddedRows& values = call_.own_values ? value_rows_ : rows_;
    if (results_.out != nullptr) turner_(turned_.data(), values.row(0), count, values.size);
    return true;
  }

  void multiply(HeadBlock block, float* scores) {
    of(block).query.multiply(unit_, rows_.row(0), count, scores);
  }

  void absorb(HeadBlock block, float* scores, float scale, SoftmaxState& state) {
    const bool exact = results_.max_scores != nullptr;
    const bool rescales =
        unit_->softmax({scores, nullptr, nullptr, count, block.width, scale, exact}, state);
    if (results_.out == nullptr) return;
    if (rescales) of(block).out.scale(unit_, state.rescale);
    of(block).out.add(unit_, turned_.data(), reinterpret_cast<const u32*>(scores), count);
  }

  void write(HeadBlock block, const float* factors) {
    of(block).out.end(unit_);
    u16* to = static_cast<u16*>(results_.out) + (first_row + block.first) * call_.value_columns;
    for (int lane = 0; lane < block.heads; ++lane, to += call_.value_columns) {
      of(block).out.write(unit_, to, lane, factors[lane]);
    }
  }

 private:
  struct Heads {
    PairLanes query;
    LaneSums out;
  };
  Heads& of(HeadBlock block) { return blocks_[block.first / kTileQueries]; }

  const SparseResults& results_;
  PairUnit unit_;
  PaddedRows rows_, value_rows_;
  Turner turner_;
  Buffer<u16> turned_{static_cast<std::size_t>(turner_.columns) * kTileKeys};
  std::vector<Heads> blocks_;
};

}  // namespace foveate::cpu
