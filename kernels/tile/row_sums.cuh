// How a GPU makes the sums of row_terms.h.
#pragma once

#include "kernels/expr/approximate.cuh"
#include "kernels/params/row_terms.h"
#include "kernels/tile/register_tile.cuh"

namespace foveate {

// For the first kRows of two rows that are each other's neighbours. kLanes lanes share their
// columns, which are at most kColumns. Rows start at multiples of 16 bytes.
template <int kLanes, int kColumns, int kRows, class Element>
FOVEATE_INLINE void sum_outputs(Element* const (&out)[2], Element* const (&d_out)[kRows],
                                int columns, OutputSums (&sums)[kRows]) {
  constexpr int kChunk = 16 / sizeof(Element), kChunksAtOnce = 4;
  struct alignas(16) Chunk {
    Element values[kChunk];
  };
  const auto add = [&](int row, Element own, Element gradient, Element neighbour) {
    const OutputSums one = OutputSums::of(decode(own), decode(gradient), decode(neighbour));
    sums[row] = {sums[row].dot + one.dot, sums[row].size + one.size,
                 sums[row].distance + one.distance};
  };
  const int lane = threadIdx.x % kLanes, whole = columns / kChunk * kChunk;
#pragma unroll 1
  for (int first = 0; first < kColumns; first += kChunksAtOnce * kChunk * kLanes) {
    Chunk values[kChunksAtOnce][2] = {}, gradients[kChunksAtOnce][kRows] = {};
    const auto each_chunk = [](auto visit) {
      constexpr int kChunks = lesser(kChunksAtOnce, ceil_div(kColumns, kChunk * kLanes));
      FOVEATE_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) visit(chunk);
    };
    each_chunk([&](int chunk) {
      const int column = first + (chunk * kLanes + lane) * kChunk;
      const auto load = [&](Chunk& to, const Element* row) {
        if (column < whole) to = *reinterpret_cast<const Chunk*>(row + column);
      };
      FOVEATE_UNROLL for (int row = 0; row < 2; ++row) load(values[chunk][row], out[row]);
      FOVEATE_UNROLL for (int row = 0; row < kRows; ++row) load(gradients[chunk][row], d_out[row]);
    });
    each_chunk([&](int chunk) {
      FOVEATE_UNROLL for (int row = 0; row < kRows; ++row) {
        FOVEATE_UNROLL for (int i = 0; i < kChunk; ++i) {
          add(row, values[chunk][row].values[i], gradients[chunk][row].values[i],
              values[chunk][1 - row].values[i]);
        }
      }
    });
  }
  FOVEATE_UNROLL for (int row = 0; row < kRows; ++row) {
#pragma unroll 1
    for (int i = whole + lane; i < columns; i += kLanes) {
      add(row, out[row][i], d_out[row][i], out[1 - row][i]);
    }
    sums[row] = {sum_lanes<kLanes>(sums[row].dot), sum_lanes<kLanes>(sums[row].size),
                 sum_lanes<kLanes>(sums[row].distance)};
  }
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
