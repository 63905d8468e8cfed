// How a GPU makes the sums of row_terms.h.
#pragma once

#include "kernels/expr/approximate.cuh"
#include "kernels/params/row_terms.h"
#include "kernels/tile/register_tile.cuh"

namespace foveate {

// kLanes lanes share a row of at most kColumns. Rows start at multiples of 16 bytes.
template <int kLanes, int kColumns, class Element>
FOVEATE_INLINE OutputSums sum_output(const Element* out, const Element* d_out,
                                     const Element* neighbour, int columns) {
  struct alignas(16) Chunk {
    Element values[8];
  };
  OutputSums sums;
  const auto add = [&](const Element* a, const Element* b, const Element* c, int i) {
    const OutputSums one = OutputSums::of(decode(a[i]), decode(b[i]), decode(c[i]));
    sums = {sums.dot + one.dot, sums.size + one.size, sums.distance + one.distance};
  };
  FOVEATE_UNROLL for (int first = 0; first < kColumns; first += 8 * kLanes) {
    const int column = first + threadIdx.x % kLanes * 8;
    if (column + 8 <= columns) {
      const auto at = [&](const Element* row) {
        return *reinterpret_cast<const Chunk*>(row + column);
      };
      const Chunk a = at(out), b = at(d_out), c = at(neighbour);
      FOVEATE_UNROLL for (int i = 0; i < 8; ++i) add(a.values, b.values, c.values, i);
    } else {
      for (int i = column; i < columns; ++i) add(out, d_out, neighbour, i);
    }
  }
  return {sum_lanes<kLanes>(sums.dot), sum_lanes<kLanes>(sums.size),
          sum_lanes<kLanes>(sums.distance)};
}

// A thread's share of the sums of its two rows.
struct ThreadRowSums {
  float factor;  // Positive.
  RowSums rows[kThreadRows];

  // A masked pair's score is minus infinity.
  template <int kColumns>
  FOVEATE_INLINE void add(Accumulator<kColumns>& scores, Accumulator<kColumns>& d_weights) {
    RowSums tile[kThreadRows];
    scores.for_each(
        [&](float score, int row, int) { tile[row].top = fmaxf(tile[row].top, score); });
    scores.for_each([&](float score, int row, int slot) {
      const float weight = approximate(op::Exp2{}, (score - tile[row].top) * (factor * kLog2E));
      tile[row].weights += weight;
      tile[row].weighted += weight * d_weights.at(row, slot);
    });
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      rows[row] = rows[row].joined(tile[row], factor);
    }
  }

  // The whole warp calls this. One lane of each quad calls `take(row, its sums)` for each row.
  template <class Take>
  FOVEATE_INLINE void finish(Take take) const {
    const bool odd = threadIdx.x % 2 != 0;
    const auto across = [](RowSums sums, int bit) -> RowSums {
      return {__shfl_xor_sync(kAllLanes, sums.top, bit),
              __shfl_xor_sync(kAllLanes, sums.weights, bit),
              __shfl_xor_sync(kAllLanes, sums.weighted, bit)};
    };
    const auto row = [&](bool second) -> RowSums {  // An index would put them in local memory.
      const RowSums a = rows[0], b = rows[1];
      return {second ? b.top : a.top, second ? b.weights : a.weights,
              second ? b.weighted : a.weighted};
    };
    RowSums sums = row(odd).joined(across(row(!odd), 1), factor);
    sums = sums.joined(across(sums, 2), factor);
    if (threadIdx.x % kQuad < kThreadRows) take(int{odd}, sums);
  }
};

}  // namespace foveate
