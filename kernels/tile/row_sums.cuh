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
  bool searches = true;  // For the largest score.

  // Unless a row is far, its lse does as well as that score. The whole warp calls this.
  FOVEATE_INLINE void start_from(const float (&lse)[kThreadRows]) {
    searches = __any_sync(kAllLanes, is_far(lse[0]) || is_far(lse[1]));
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      rows[row] = {searches ? kLowestFloat
                            : (lse[row] == -infinity() ? 0 : __fdividef(lse[row], factor))};
    }
  }

  // A masked pair's score is minus infinity.
  template <int kColumns>
  FOVEATE_INLINE void add(Accumulator<kColumns>& scores, Accumulator<kColumns>& d_weights) {
    search(scores), weigh(scores), add_gradients(scores, d_weights);
  }

  // Its three parts, of which only the last needs the weights' gradients.
  template <int kColumns>
  FOVEATE_INLINE void search(Accumulator<kColumns>& scores) {
    if (!searches) return;
    float top[kThreadRows] = {rows[0].top, rows[1].top};
    scores.for_each([&](float score, int row, int) { top[row] = fmaxf(top[row], score); });
    scores.for_each([&](float& score, int row, int) { score -= top[row]; });
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const float rescale = approximate(op::Exp2{}, (rows[row].top - top[row]) * (factor * kLog2E));
      rows[row] = {top[row], rows[row].weights * rescale, rows[row].weighted * rescale};
    }
  }

  template <int kColumns>
  FOVEATE_INLINE void weigh(Accumulator<kColumns>& scores) {
    const float scale = factor * kLog2E;
    float added[kThreadRows] = {};
    scores.for_each([&](float& value, int row, int) {
      value = approximate(op::Exp2{}, fmaf(value, scale, searches ? 0 : -rows[row].top * scale));
      added[row] += value;
    });
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) rows[row].weights += added[row];
  }

  template <int kColumns>
  FOVEATE_INLINE void add_gradients(Accumulator<kColumns>& weights,
                                    Accumulator<kColumns>& d_weights) {
    float added[kThreadRows][2] = {};
    weights.for_each([&](float weight, int row, int slot) {
      added[row][slot % 2] += weight * d_weights.at(row, slot);
    });
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) rows[row].weighted +=
        added[row][0] + added[row][1];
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
