// Joins the results over separate keys: those of a launch's splits, or a user's.
#pragma once

#include "kernels/tile/results.cuh"

namespace foveate {

// A warp merges kColumns of a row's `columns`, in a fixed order. `statistics(part)` gives a part's
// maximum and sum, `entry(part, column)` its output times that sum, and `finish(maximum, sum)` what
// to multiply the total by.
template <int kColumns, class Element>
FOVEATE_INLINE void merge_parts(int count, float score_factor, int first_column, int columns,
                                Element* to, auto statistics, auto entry, auto finish) {
  float maximum = kLowestFloat, sum = 0;
  for (int part = lane_index(); part < count; part += kWarpSize) {
    maximum = fmaxf(maximum, statistics(part).x);
  }
  maximum = max_lanes<kWarpSize>(maximum);

  constexpr int kEach = kColumns / kWarpSize, kAtOnce = 32 / kEach;
  float out[kEach] = {};
  for (int first = 0; first < count; first += kAtOnce) {
    // All loads start before any is used. Past the ends they repeat the last, and count for
    // nothing.
    float2 own[kAtOnce];
    float entries[kAtOnce][kEach];
    FOVEATE_UNROLL for (int at = 0; at < kAtOnce; ++at) {
      const int part = min(first + at, count - 1);
      own[at] = statistics(part);
      FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) {
        entries[at][i] = entry(part, min(first_column + i * kWarpSize + lane_index(), columns - 1));
      }
    }
    FOVEATE_UNROLL for (int at = 0; at < kAtOnce; ++at) {
      const float weight =
          first + at >= count
              ? 0
              : approximate(op::Exp2{}, (own[at].x - maximum) * (score_factor * kLog2E));
      sum += weight * own[at].y;
      FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) out[i] += weight * entries[at][i];
    }
  }

  const float factor = finish(maximum, sum);
  FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) {
    const int column = first_column + i * kWarpSize + lane_index();
    if (column < columns) to[column] = encode<Element>(out[i] * factor);
  }
}

template <int kColumns, class Element>
FOVEATE_INLINE void combine_splits(const Results& results, ResultRow row, int splits,
                                   int first_column, Element* to) {
  const i64 first = row.split_row * splits;
  const int columns = results.out.columns;
  const float2* statistics = reinterpret_cast<const float2*>(results.split_statistics) + first;
  merge_parts<kColumns>(
      splits, results.score_factor, first_column, columns, to,
      [&](int split) { return statistics[split]; },
      [&](int split, int column) {
        return (results.split_out + (first + split) * columns)[column];
      },
      [&](float maximum, float sum) {
        return finish_row(results, row, maximum, sum, first_column + lane_index() == 0);
      });
}

}  // namespace foveate
