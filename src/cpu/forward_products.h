// The forward loop's two matmuls and the softmax between them: in fp32, or on pairs of bf16.
#pragma once

#include "src/cpu/pair_tiles.h"
#include "src/plan/work.h"

namespace foveate::cpu {

class WideForward {
 public:
  WideForward(const VectorKernels& kernels, const Attention& call)
      : kernels_(kernels),
        call_(call),
        query_(i64{kTileQueries} * call.head_size()),
        out_(i64{kTileQueries} * call.value_size()),
        widened_(i64{kTileKeys} * std::max(call.head_size(), call.value_size())) {}

  void begin(const TileRows& rows) {
    width_ = rows.width;
    std::fill_n(out_.data(), call_.value_size() * width_, 0);
    read_lanes(call_.query, rows, query_.data());
  }

  void score(KeyTile keys, float* scores) const {
    add_scores(scores, nullptr, call_.key, keys, query_.data());
  }

  void absorb(KeyTile keys, float* scores, const int* kept, const int* undropped,
              SoftmaxState& state) const {
    kernels_.softmax(scores, kept, keys.count, width_, call_.score.factor * kLog2E, state);
    if (undropped != nullptr) kernels_.zero_unless(scores, undropped, keys.count * width_);
    add_values(out_.data(), state.rescale, call_.value, keys, scores);
  }

  void end() const {}

  void write(const TileRows& rows, int lane, float factor) const {
    write_row(call_.results.out, rows.batch, rows.heads[lane], rows.queries[lane], &out_[lane],
              width_, factor);
  }

  // Its two matmuls on other operands, for tangents. See Product for `carry`.
  void add_scores(float* to, const float* carry, const TensorView& key, KeyTile keys,
                  const float* query) const {
    const int size = call_.head_size();
    kernels_.multiply({to, carry, rows_of(key, keys), size, 1, query, keys.count, size, width_});
  }
  void add_values(float* to, const float* carry, const TensorView& value, KeyTile keys,
                  const float* weights) const {
    const int size = call_.value_size();
    kernels_.multiply(
        {to, carry, rows_of(value, keys), 1, size, weights, size, keys.count, width_});
  }
  const float* query() const { return query_.data(); }
  float* out() const { return out_.data(); }

 private:
  const float* rows_of(const TensorView& tensor, KeyTile keys) const {
    return dense_rows(kernels_, tensor, keys, widened_.data());
  }

  const VectorKernels& kernels_;
  const Attention& call_;
  int width_ = 0;
  Buffer<float> query_, out_, widened_;
};

class PairForward {
 public:
  PairForward(const VectorKernels& kernels, const Attention& call, const TurnedTensor& values)
      : unit_(*kernels.pairs),
        call_(call),
        values_(values),
        rows_(call.head_size()),
        query_(call.head_size()),
        out_(call.value_size()) {}

  void begin(const TileRows& rows) {
    width_ = rows.width;
    out_.begin(width_);
    query_.set(unit_, rows_.of_lanes(call_.query, rows), width_);
  }

  void score(KeyTile keys, float* scores) const {
    query_.multiply(unit_, rows_.of_keys(call_.key, keys), keys.count, scores);
  }

  void absorb(KeyTile keys, float* scores, const int* kept, const int* undropped,
              SoftmaxState& state) {
    const PairSoftmax tile{scores,
                           kept,
                           undropped,
                           keys.count,
                           width_,
                           call_.score.factor * kLog2E,
                           call_.results.max_scores != nullptr};
    if (unit_->softmax(tile, state)) out_.scale(unit_, state.rescale);
    out_.add(unit_, values_.tile(keys), reinterpret_cast<const u32*>(scores), keys.count);
  }

  void end() const { out_.end(unit_); }

  void write(const TileRows& rows, int lane, float factor) const {
    out_.write(unit_,
               row_of<u16>(call_.results.out, rows.batch, rows.heads[lane], rows.queries[lane]),
               lane, factor);
  }

 private:
  PairUnit unit_;
  const Attention& call_;
  TurnedTensor::Reader values_;
  PaddedRows rows_;
  PairLanes query_;
  LaneSums out_;
  int width_ = 0;
};

}  // namespace foveate::cpu
