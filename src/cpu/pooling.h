// The largest weight in each block. Weights are known only when a row ends, so until then each
// row's largest score in each cell of keys is kept.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>
#include <vector>

#include "src/cpu/buffer.h"
#include "src/cpu/tile_function.h"
#include "src/plan/work.h"

namespace foveate::cpu {

class Pooling {
 public:
  Pooling(const VectorKernels& kernels, const Attention& call)
      : kernels_(kernels),
        call_(call),
        results_(call.block_maxima()),
        cell_keys_(std::gcd(results_.block, kTileKeys)),
        scores_(ceil_div<i64>(call.shape.keys, cell_keys_) * kTileQueries) {}

  void note(const float* scores, const int* kept, int first_key, int keys, int width) {
    for (int first = 0; first < keys; first += cell_keys_) {
      const int skipped = first * width;
      kernels_.largest(&scores_[std::ssize(first_keys_) * kTileQueries], scores + skipped,
                       kept == nullptr ? nullptr : kept + skipped,
                       std::min(cell_keys_, keys - first), width);
      first_keys_.push_back(first_key + first);
    }
  }

  void finish_task(const TileRows& rows, const SoftmaxState& softmax) {
    const float factor = call_.score.factor;
    for (int first = 0; first < rows.count; first += kPooledRows) {
      const int count = std::min(kPooledRows, rows.count - first);
      float log_sums[kPooledRows];
      for (int i = 0; i < count; ++i) log_sums[i] = std::log(softmax.sum[first + i]);
      u32* to =
          results_.row_of(rows.batch * call_.shape.heads + rows.heads[0], rows.queries[first]);
      for (i64 cell = 0; cell < std::ssize(first_keys_); ++cell) {
        float top = -infinity();
        for (int i = 0; i < count; ++i) {
          const float score = scores_[cell * kTileQueries + first + i];
          const float gap = (score - softmax.maximum[first + i]) * factor - log_sums[i];
          if (score != -infinity() && (gap > top || std::isnan(gap))) top = gap;
        }
        raise(to[first_keys_[cell] / results_.block], bit_cast<u32>(std::exp(top)));
      }
    }
    first_keys_.clear();
  }

 private:
  // A block may have rows in several tasks.
  static void raise(u32& shared, u32 bits) {
    const std::atomic_ref<u32> entry(shared);
    for (u32 seen = entry; seen < bits && !entry.compare_exchange_weak(seen, bits);) continue;
  }

  const VectorKernels& kernels_;
  const Attention& call_;
  BlockMaxima results_;
  int cell_keys_;
  Buffer<float> scores_;  // [cell, in the order met][lane]
  std::vector<int> first_keys_;
};

}  // namespace foveate::cpu
