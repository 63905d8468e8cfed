// The backward loop's five matmuls: in fp32, or on pairs of bf16.
#pragma once

#include "src/cpu/pair_tiles.h"
#include "src/plan/work.h"

namespace foveate::cpu {

// Where a step adds its keys' and values' gradients. Rows are padded like a tile's lanes.
struct KeyGradients {
  float *keys, *values;
};

class WideBackward {
 public:
  WideBackward(const VectorKernels& kernels, const Attention& call, const Backward& backward)
      : kernels_(kernels),
        call_(call),
        backward_(backward),
        key_width_(round_up(call.head_size(), kernels.lanes)),
        value_width_(round_up(call.value_size(), kernels.lanes)) {
    std::fill_n(ones_.data(), kWidest, 1.F);
  }

  void begin(const TileRows& rows) {
    width_ = rows.width, count_ = rows.count;
    read_lanes(call_.query, rows, query_.data());
    read_lanes(backward_.d_out, rows, d_out_.data());
    std::fill_n(d_query_.data(), call_.head_size() * width_, 0);
    transpose(query_, call_.head_size(), query_rows_, key_width_);
    transpose(d_out_, call_.value_size(), d_out_rows_, value_width_);
  }

  void recompute(KeyTile keys, float* scores, float* d_weights) {
    const int head_size = call_.head_size(), value_size = call_.value_size();
    key_ = dense_rows(kernels_, call_.key, keys, widened_key_.data());
    const float* value = dense_rows(kernels_, call_.value, keys, widened_value_.data());
    kernels_.multiply(
        {scores, nullptr, key_, head_size, 1, query_.data(), keys.count, head_size, width_});
    kernels_.multiply(
        {d_weights, nullptr, value, value_size, 1, d_out_.data(), keys.count, value_size, width_});
  }

  void accumulate(KeyTile keys, const float* weights, const float* d_scores,
                  KeyGradients to) const {
    const int size = call_.head_size();
    const float* ones = ones_.data();
    kernels_.multiply({d_query_.data(), ones, key_, 1, size, d_scores, size, keys.count, width_});
    kernels_.multiply(
        {to.keys, ones, d_scores, width_, 1, query_rows_.data(), keys.count, count_, key_width_});
    kernels_.multiply({to.values, ones, weights, width_, 1, d_out_rows_.data(), keys.count, count_,
                       value_width_});
  }

  void write(const TileRows& rows, float factor) const {
    for (int lane = 0; lane < rows.count; ++lane) {
      write_row(backward_.d_query, rows.batch, rows.heads[0], rows.queries[lane], &d_query_[lane],
                width_, factor);
    }
  }

 private:
  static constexpr int kWidest = 512;

  static Buffer<float> tile(int columns) { return Buffer<float>(i64{kTileQueries} * columns); }

  void transpose(const Buffer<float>& lanes, int columns, const Buffer<float>& rows,
                 int width) const {
    for (int lane = 0; lane < count_; ++lane) {
      for (int i = 0; i < width; ++i) {
        rows[lane * width + i] = i < columns ? lanes[i * width_ + lane] : 0;
      }
    }
  }

  const VectorKernels& kernels_;
  const Attention& call_;
  const Backward& backward_;
  int key_width_, value_width_, width_ = 0, count_ = 0;
  const float* key_ = nullptr;
  Buffer<float> ones_{kWidest};
  Buffer<float> query_ = tile(key_width_), query_rows_ = tile(key_width_),
                d_query_ = tile(key_width_);
  Buffer<float> d_out_ = tile(value_width_), d_out_rows_ = tile(value_width_);
  Buffer<float> widened_key_ = tile(key_width_), widened_value_ = tile(value_width_);
};

class PairBackward {
 public:
  PairBackward(const VectorKernels& kernels, const Attention& call, const Backward& backward,
               const TurnedTensor& keys)
      : unit_(*kernels.pairs),
        call_(call),
        backward_(backward),
        turned_keys_(keys),
        of_keys_(call.head_size()),
        of_values_(call.value_size()),
        d_query_(call.head_size()) {}

  void begin(const TileRows& rows) {
    width_ = rows.width;
    of_keys_.begin(unit_, call_.query, rows);
    of_values_.begin(unit_, backward_.d_out, rows);
    d_query_.begin(width_);
  }

  void recompute(KeyTile keys, float* scores, float* d_weights) const {
    of_keys_.lanes.multiply(unit_, of_keys_.rows.of_keys(call_.key, keys), keys.count, scores);
    of_values_.lanes.multiply(unit_, of_values_.rows.of_keys(call_.value, keys), keys.count,
                              d_weights);
  }

  // It adds nonsense to the rows of up to kPairLines keys past the last.
  void accumulate(KeyTile keys, const float* weights, const float* d_scores, KeyGradients to) {
    unit_->pair_floats(pairs_.data(), d_scores, keys.count, width_);
    d_query_.add(unit_, turned_keys_.tile(keys), pairs_.data(), keys.count);
    const int lines = round_up(keys.count, kPairLines);
    const auto add = [&](float* sums, const float* factors, const Side& side) {
      auto* rounded = reinterpret_cast<u16*>(pairs_.data());
      unit_->narrow(rounded, factors, lines * width_, 1);
      unit_->multiply(
          {sums, true, rounded, width_, side.by_query.data(), lines, width_, side.rows.size});
    };
    add(to.keys, d_scores, of_keys_);
    add(to.values, weights, of_values_);
  }

  void write(const TileRows& rows, float factor) const {
    d_query_.end(unit_);
    for (int lane = 0; lane < rows.count; ++lane) {
      d_query_.write(unit_,
                     row_of<u16>(backward_.d_query, rows.batch, rows.heads[0], rows.queries[lane]),
                     lane, factor);
    }
  }

 private:
  // The queries, which meet the keys, or the output's gradient, which meets the values.
  struct Side {
    explicit Side(int columns)
        : rows(columns), lanes(columns), by_query(i64{kTileQueries / 2} * rows.size) {}

    void begin(const PairUnit& unit, const TensorView& tensor, const TileRows& tile) {
      const u16* own = rows.of_lanes(tensor, tile);
      lanes.set(unit, own, tile.width);
      unit->pair_rows(by_query.data(), own, tile.count, rows.size, rows.size);
    }

    PaddedRows rows;
    PairLanes lanes;
    Buffer<u32> by_query;  // [query / 2][column]
  };

  PairUnit unit_;
  const Attention& call_;
  const Backward& backward_;
  TurnedTensor::Reader turned_keys_;
  Side of_keys_, of_values_;
  LaneSums d_query_;
  Buffer<u32> pairs_{kTileEntries / 2};
  int width_ = 0;
};

}  // namespace foveate::cpu
