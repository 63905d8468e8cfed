// Between bf16 tensors and the tiles that the pair kernels take.
#pragma once

#include <algorithm>
#include <optional>

#include "src/cpu/buffer.h"
#include "src/cpu/pair_kernels.h"
#include "src/cpu/tile_data.h"
#include "src/cpu/watch.h"

namespace foveate::cpu {

inline bool uses_pairs(const VectorKernels& kernels, DType dtype) {
  return kernels.pairs != nullptr && dtype == DType::kBFloat16;
}

// While it lives, its thread may multiply pairs.
class PairUnit {
 public:
  explicit PairUnit(const PairKernels& kernels)
      : kernels_(kernels), outer_(std::exchange(Watch::after_poll, kernels.acquire)) {
    kernels.acquire();
  }
  PairUnit(const PairUnit&) = delete;
  PairUnit& operator=(const PairUnit&) = delete;
  ~PairUnit() {
    kernels_.release();
    Watch::after_poll = outer_;
  }

  const PairKernels* operator->() const { return &kernels_; }

 private:
  const PairKernels& kernels_;
  void (*outer_)();
};

// A tile's rows, each padded with zeros to whole steps of a product.
class PaddedRows {
 public:
  explicit PaddedRows(int columns)
      : size(round_up(columns, kPairDepth)), columns_(columns), rows_(i64{kTileKeys} * size) {
    std::fill_n(rows_.data(), kTileKeys * size, 0);
  }

  const int size;

  u16* row(int index) const { return &rows_[i64{index} * size]; }
  void set(int index, const u16* from, i64 stride = 1) const;

  const u16* of_lanes(const TensorView& tensor, const TileRows& rows) const;
  // In place if that needs no padding. Rows that lie apart would evict each other.
  const u16* of_keys(const TensorView& tensor, KeyTile keys) const;

 private:
  int columns_;
  Buffer<u16> rows_;
};

// Turns up to a tile of rows into [column][key], padded with zeros to a multiple of kPairDepth
// keys.
class Turner {
 public:
  Turner(const PairKernels& kernels, int columns)
      : columns(round_up(columns, kPairDepth)),
        kernels_(kernels),
        pairs_(i64{kTileKeys / 2} * this->columns) {}

  const int columns;

  void operator()(u16* to, const u16* rows, int keys, int row_size) const {
    kernels_.pair_rows(pairs_.data(), rows, keys, columns, row_size);
    kernels_.transpose(to, pairs_.data(), round_up(keys, kPairDepth) / 2, columns);
  }

 private:
  const PairKernels& kernels_;
  Buffer<u32> pairs_;
};

// All of a tensor's tiles of keys, turned ahead of time if the plan reads each often enough.
class TurnedTensor {
 public:
  TurnedTensor(const PairKernels& kernels, const TensorView& tensor, i64 steps, int threads);

  // One for each thread.
  class Reader {
   public:
    explicit Reader(const TurnedTensor& source);
    const u16* tile(KeyTile keys) const;
    void turn(u16* to, KeyTile keys) const;

   private:
    const TurnedTensor& source_;
    PaddedRows rows_;
    Turner turner_;
    Buffer<u16> spare_;
  };

 private:
  const PairKernels& kernels_;
  const TensorView& tensor_;
  i64 batches_, tiles_, tile_size_;
  std::optional<Buffer<u16>> turned_;
};

// A sum of products, [column][lane], that leaves as rows of bf16.
class LaneSums {
 public:
  explicit LaneSums(int columns)
      : columns_(columns),
        lines_(round_up(columns, kPairLines)),
        lanes_(i64{kTileQueries} * lines_),
        rows_(i64{kTileQueries} * lines_) {}

  void begin(int width) { width_ = width, empty_ = true; }
  void scale(const PairUnit& unit, const float* factors) const {
    if (!empty_) unit->scale_lanes(lanes_.data(), factors, lines_, width_);
  }
  void add(const PairUnit& unit, const u16* turned, const u32* weights, int keys) {
    const int depth = round_up(keys, kPairDepth);
    unit->multiply({lanes_.data(), !empty_, turned, depth, weights, lines_, depth, width_});
    empty_ = false;
  }
  void end(const PairUnit& unit) const {
    if (empty_) std::fill_n(lanes_.data(), lines_ * width_, 0);
    unit->transpose(rows_.data(), lanes_.data(), lines_, width_);
  }
  void write(const PairUnit& unit, u16* to, int lane, float factor) const {
    unit->narrow(to, &rows_[i64{lane} * lines_], columns_, factor);
  }

 private:
  int columns_, lines_, width_ = 0;
  bool empty_ = true;
  Buffer<float> lanes_, rows_;
};

// A tile's queries, or their outputs' gradients, as [column / 2][lane] pairs.
class PairLanes {
 public:
  explicit PairLanes(int columns)
      : depth_(round_up(columns, kPairDepth)), pairs_(i64{kTileQueries} * depth_ / 2) {}

  // From padded rows.
  void set(const PairUnit& unit, const u16* rows, int width) {
    width_ = width;
    unit->transpose(pairs_.data(), rows, width, depth_ / 2);
  }
  // to[key][lane], from padded rows. It reads and writes up to a multiple of kPairLines keys.
  void multiply(const PairUnit& unit, const u16* rows, int keys, float* to) const {
    unit->multiply(
        {to, false, rows, depth_, pairs_.data(), round_up(keys, kPairLines), depth_, width_});
  }

 private:
  int depth_, width_ = 0;
  Buffer<u32> pairs_;
};

}  // namespace foveate::cpu
