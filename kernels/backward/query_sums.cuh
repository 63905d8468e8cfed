// The query's gradient, where the launch over the keys makes it.
#pragma once

#include "kernels/backward/places.cuh"

namespace foveate {

// A patch is a strip of queries by a slab. It lies in memory as its lanes hold it, so that each
// addition fills whole lines.
template <class Element, BackwardShape kShape>
struct QuerySums {
  static constexpr int kPatchColumns =
      kShape.warps.portable() ? kSlabColumns : lesser(kSlabColumns, kShape.head_size);
  using Patch = Accumulator<kPatchColumns>;
  static constexpr u32 kNowhere = ~0U;
  static constexpr int kStripEntries = kShape.head_size * kWarpRows;

  FOVEATE_INLINE static u32 count_strips(const BackwardParams& params) {
    return ceil_div<u32>(params.walk.schedule.keys, kWarpRows);
  }

  FOVEATE_INLINE static u32 strip_at(const BackwardParams& params, const Task& task,
                                     u32 first_query) {
    const u32 stream = task.batch * params.query_heads + task.first_head;
    const u32 strip = stream * count_strips(params) + first_query / kWarpRows;
    return first_query < params.walk.schedule.keys ? strip : kNowhere;
  }

  // Straight from the registers: shared memory has no bandwidth to spare.
  FOVEATE_INLINE static void add(const BackwardParams& params, u32 strip, int slab, Patch& patch) {
    if (strip == kNowhere) return;
    const int first_column = slab * kSlabColumns;
    if constexpr (kShape.owns_queries != 0)
      return Gradient(params, strip).store(first_column, patch);
    float* to = lanes_part(params, strip, first_column);
    FOVEATE_UNROLL for (int i = 0; i < kValues; i += kAtOnce) {
      if (exists(slab, i)) add_to<kAtOnce>(to + i * kWarpSize, patch.values + i);
    }
  }

  // A warp rounds a strip into the gradient, so many columns at a time.
  template <int kColumns>
  FOVEATE_INLINE static void finish(const BackwardParams& params, u32 strip) {
    struct alignas(kAtOnce * sizeof(float)) Some {
      float values[kAtOnce];
    };
    const Gradient gradient(params, strip);
#pragma unroll 1
    for (int column = 0; column < kShape.head_size; column += kColumns) {
      const Some* from = reinterpret_cast<const Some*>(lanes_part(params, strip, column));
      Accumulator<kColumns> part;
      FOVEATE_UNROLL for (int i = 0; i < kColumns / 2; i += kAtOnce) {
        const bool real = kShape.head_size % kColumns == 0 || column + 2 * i < kShape.head_size;
        const Some some = real ? from[i / kAtOnce * kWarpSize] : Some{};
        FOVEATE_UNROLL for (int j = 0; j < kAtOnce; ++j) part.values[i + j] = some.values[j];
      }
      gradient.store(column, part);
    }
  }

  // One warp to each strip. The keepers have left the last ones, so those go first.
  FOVEATE_INLINE static void finish_rest(const BackwardParams& params) {
    const QuerySumsTable& table = params.query_sums;
    if (warp_in_grid() >= table.strips) return;
    const u32 strip = table.strips - 1 - warp_in_grid();
    if (table.finishers > 0 && strip < table.finished_to[strip % table.finishers]) return;
    finish<lesser(kShape.head_size, 2 * kSlabColumns)>(params, strip);
  }

 private:
  static constexpr int kValues = kPatchColumns / 2, kAtOnce = kShape.warps.portable() ? 1 : 4;

  // A thread's two rows of a strip.
  struct Gradient {
    const BackwardParams& params;
    Element* first_row;
    int rows_left;

    FOVEATE_INLINE Gradient(const BackwardParams& params, u32 strip) : params(params) {
      const u32 stream = strip / count_strips(params);
      const int query = strip % count_strips(params) * kWarpRows + row_in_warp(0);
      first_row = params.d_query.row<Element>(stream / params.query_heads,
                                              stream % params.query_heads, query);
      rows_left = params.walk.schedule.keys - query;
    }

    template <int kColumns>
    FOVEATE_INLINE void store(int first_column, Accumulator<kColumns>& part) const {
      part.scale_rows({params.factor, params.factor});
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        if (8 * row >= rows_left) continue;
        part.template store_row<kShape.aligned_output != 0, kColumns>(
            row, first_row + 8 * row * params.d_query.strides[2] + first_column,
            params.d_query.columns - first_column);
      }
    }
  };

  // Whether the head has the column of a lane's value.
  FOVEATE_INLINE static bool exists(int slab, int value) {
    constexpr int kLast = kShape.slabs() - 1;
    return 2 * value < kShape.head_size - kLast * kSlabColumns || slab < kLast;
  }
  FOVEATE_INLINE static float* lanes_part(const BackwardParams& params, u32 strip, int column) {
    const int within = column * kWarpRows + kAtOnce * lane_index();
    return as_base(params.query_sums.sums + i64{strip} * kStripEntries + within);
  }
};

}  // namespace foveate
