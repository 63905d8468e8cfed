// From a row's softmax statistics to what the caller gets.
#pragma once

#include "kernels/params/results.h"
#include "kernels/tile/softmax.cuh"

namespace foveate {

struct ResultRow {
  i64 number;
  int head;
  i64 split_row = number;  // Its place among the rows that splits leave.
};

// Returns what the row's output is to be multiplied by. With `write`, stores its statistics.
FOVEATE_INLINE float finish_row(const Results& results, ResultRow row, float maximum, float sum,
                                bool write) {
  const float largest = sum == 0 ? -infinity() : maximum * results.score_factor;
  if (write && results.lse != nullptr) {
    results.lse[row.number] = largest + approximate(op::Log{}, sum);
  }
  if (write && results.max_scores != nullptr) results.max_scores[row.number] = largest;
  float total = sum;
  if (results.sinks.given()) {
    total += approximate(op::Exp{}, results.sinks.of(row.head) - largest);
  }
  return sum == 0 ? 0 : __fdividef(results.kept_scale * results.value_scale.of(row.head), total);
}

// The even lanes of a quad finish its first row, and the odd lanes the second.
FOVEATE_INLINE int row_to_finish() { return threadIdx.x % 2; }

// The same for a thread's two rows, or for one split's share of them. `row` and `real` describe
// `row_to_finish()`.
FOVEATE_INLINE void finish_rows(const Results& results, const OnlineSoftmax& softmax, ResultRow row,
                                bool real, int split, int splits, float (&factors)[kThreadRows]) {
  const bool odd = row_to_finish() != 0;
  float sum = odd ? softmax.sum[1] : softmax.sum[0];
  sum += __shfl_xor_sync(kAllLanes, odd ? softmax.sum[0] : softmax.sum[1], 1);
  sum += __shfl_xor_sync(kAllLanes, sum, 2);
  const float maximum = odd ? softmax.maximum[1] : softmax.maximum[0];
  const bool write = threadIdx.x % kQuad < kThreadRows && real;
  float mine = 1;
  if (splits > 1) {
    float2* statistics = reinterpret_cast<float2*>(results.split_statistics);
    if (write) statistics[row.split_row * splits + split] = {maximum, sum};
  } else {
    mine = finish_row(results, row, maximum, sum, write);
  }
  const float other = __shfl_xor_sync(kAllLanes, mine, 1);
  factors[0] = odd ? other : mine;
  factors[1] = odd ? mine : other;
}

}  // namespace foveate
