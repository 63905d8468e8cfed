// Where a forward kernel leaves its results. Statistics are contiguous, one for each row.
#pragma once

#include "kernels/params/rows.h"
#include "kernels/params/sinks.h"

namespace foveate {

struct Results {
  StridedRows out;
  float* lse;  // This and `max_scores` may be null.
  float* max_scores;
  Sinks sinks;
  float kept_scale;    // 1 / (1 - the probability of dropping).
  float score_factor;  // Positive. What the score functor leaves to the softmax to multiply by.

  // With several splits, what each leaves for the combine kernel.
  float* split_out;         // [row][split][column]
  float* split_statistics;  // [row][split][maximum, sum]
};

constexpr int kCombineThreads = 128;

}  // namespace foveate
