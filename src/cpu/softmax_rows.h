// The start and the end of a tile's online softmax.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/params/sinks.h"
#include "src/cpu/vector_kernels.h"

namespace foveate::cpu {

inline void reset(SoftmaxState& state) {
  std::ranges::fill(state.maximum, kLowestFloat);
  std::ranges::fill(state.sum, 0);
}

struct FinishedRow {
  float largest, lse;
  float factor;  // For the output.
};

inline FinishedRow finish(const SoftmaxState& state, int lane, float score_factor,
                          const Sinks& sinks, int head) {
  const float sum = state.sum[lane];
  if (sum == 0) return {-infinity(), -infinity(), 0};
  const float largest = state.maximum[lane] * score_factor;
  const float total = sinks.given() ? sum + std::exp(sinks.of(head) - largest) : sum;
  return {largest, largest + std::log(sum), 1 / total};
}

}  // namespace foveate::cpu
