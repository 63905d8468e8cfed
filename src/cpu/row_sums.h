// How the CPU makes the sums of row_terms.h, and keeps the terms.
#pragma once

#include "kernels/params/row_terms.h"
#include "src/cpu/buffer.h"
#include "src/cpu/softmax_rows.h"
#include "src/cpu/tile_data.h"

namespace foveate::cpu {

class OutputReader {
 public:
  OutputReader(const VectorKernels& kernels, const TensorView& out, const TensorView& d_out)
      : kernels_(kernels), out_(out), d_out_(d_out), widened_(3 * out.sizes[3]) {}

  OutputSums sums_of(KeyTile row, KeyTile neighbour) const {
    const i64 size = out_.sizes[3];
    const float* out = dense_rows(kernels_, out_, row, &widened_[0]);
    const float* d_out = dense_rows(kernels_, d_out_, row, &widened_[size]);
    const float* other = dense_rows(kernels_, out_, neighbour, &widened_[2 * size]);
    float dot = 0, own_size = 0, distance = 0;
#pragma omp simd reduction(+ : dot, own_size, distance)
    for (i64 i = 0; i < size; ++i) {
      const OutputSums one = OutputSums::of(out[i], d_out[i], other[i]);
      dot += one.dot, own_size += one.size, distance += one.distance;
    }
    return {dot, own_size, distance};
  }

 private:
  const VectorKernels& kernels_;
  const TensorView &out_, &d_out_;
  Buffer<float> widened_;
};

// For the lanes of one tile.
class LaneRowSums {
 public:
  void clear() {
    reset(state_);
    std::ranges::fill(weighted_, 0);
  }

  // The scores become weights. `kept` may be null.
  void add(const VectorKernels& kernels, float* scores, const float* d_weights, const int* kept,
           int keys, int width, float factor) {
    kernels.softmax(scores, kept, keys, width, factor * kLog2E, state_);
    kernels.sum_products(weighted_, state_.rescale, scores, d_weights, keys, width);
  }

  RowSums of(int lane, float kept_scale = 1) const {
    return {state_.maximum[lane], state_.sum[lane], weighted_[lane] * kept_scale};
  }

 private:
  SoftmaxState state_{};
  alignas(kVectorAlignment) float weighted_[kTileQueries] = {};
};

struct LaneTerms {
  alignas(kVectorAlignment) float shift[kTileQueries];
  alignas(kVectorAlignment) float lse[kTileQueries];  // With the sink.
  alignas(kVectorAlignment) float delta[kTileQueries];

  void set(int lane, RowTerms terms) {
    shift[lane] = terms.shift, lse[lane] = terms.lse + terms.sunk, delta[lane] = terms.delta;
  }
};

}  // namespace foveate::cpu
