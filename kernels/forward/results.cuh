// From a row's softmax statistics to what the caller gets.
#pragma once

#include "kernels/params/forward.h"
#include "kernels/tile/user_functions.cuh"

namespace foveate {

FOVEATE_INLINE i64 row_number(const Schedule& schedule, RowPosition at) {
  return (i64{at.batch} * schedule.heads + at.head) * schedule.queries + at.query;
}

// Returns what the row's output is to be multiplied by. With `write`, stores its statistics.
FOVEATE_INLINE float finish_row(const ForwardParams& params, RowPosition at, float maximum,
                                float sum, bool write) {
  const Results& results = params.results;
  const float largest = sum == 0 ? -infinity() : maximum * results.score_factor;
  if (write && results.lse != nullptr) {
    results.lse[row_number(params.walk.schedule, at)] = largest + approximate(op::Log{}, sum);
  }
  if (write && results.max_scores != nullptr) {
    results.max_scores[row_number(params.walk.schedule, at)] = largest;
  }
  float total = sum;
  if (results.sinks.given()) {
    total += approximate(op::Exp{}, results.sinks.of(at.head) - largest);
  }
  return sum == 0 ? 0 : __fdividef(results.kept_scale, total);
}

// Merges the splits of each row in a fixed order, one warp to a row.
template <class Element>
FOVEATE_INLINE void combine_splits(const ForwardParams& params) {
  await_earlier_kernels();
  const Schedule& schedule = params.walk.schedule;
  const Results& results = params.results;
  const i64 row = warp_in_grid();
  if (row >= i64{schedule.batches} * schedule.heads * schedule.queries) return;
  const u32 stream = static_cast<u32>(row) / schedule.queries;
  const RowPosition at{static_cast<int>(stream / schedule.heads),
                       static_cast<int>(stream % schedule.heads),
                       static_cast<int>(static_cast<u32>(row) % schedule.queries)};

  const float2* statistics =
      reinterpret_cast<const float2*>(results.split_statistics) + row * schedule.splits;
  float maximum = kLowestFloat, sum = 0;
  for (int split = lane_index(); split < schedule.splits; split += kWarpSize) {
    maximum = fmaxf(maximum, statistics[split].x);
  }
  maximum = max_lanes<kWarpSize>(maximum);

  constexpr int kColumnsPerLane = 256 / kWarpSize;
  float out[kColumnsPerLane] = {};
#pragma unroll 4
  for (int split = 0; split < schedule.splits; ++split) {
    const float2 own = statistics[split];
    const float weight = approximate(op::Exp2{}, (own.x - maximum) * params.exponent_scale);
    const float* part = results.split_out + (row * schedule.splits + split) * results.out.columns;
    sum += weight * own.y;
    FOVEATE_UNROLL for (int i = 0; i < kColumnsPerLane; ++i) {
      const int column = i * kWarpSize + lane_index();
      if (column < results.out.columns) out[i] += weight * part[column];
    }
  }

  const float factor = finish_row(params, at, maximum, sum, lane_index() == 0);
  Element* to = results.out.row<Element>(at.batch, at.head, at.query);
  FOVEATE_UNROLL for (int i = 0; i < kColumnsPerLane; ++i) {
    const int column = i * kWarpSize + lane_index();
    if (column < results.out.columns) to[column] = encode<Element>(out[i] * factor);
  }
}

}  // namespace foveate
