// The query's gradient, when the pass over the keys makes it too: each step adds its share in fp32.
#pragma once

#include "kernels/backward/places.cuh"

namespace foveate {

// A patch lies in memory as its lanes hold it, so that each addition fills whole lines.
template <BackwardShape kShape>
struct QuerySums {
  using Patch = Accumulator<kSlabColumns>;
  static constexpr u32 kNowhere = ~0U;

  FOVEATE_INLINE static u32 place(const BackwardParams& params, const Task& task, u32 first_query,
                                  int slab) {
    const u32 stream = task.batch * params.query_heads + task.first_head;
    const u32 strip = stream * count_strips(params) + first_query / kWarpRows;
    return first_query < params.walk.schedule.keys ? strip * kShape.slabs() + slab : kNowhere;
  }

  // Straight from the registers: shared memory has no bandwidth to spare.
  FOVEATE_INLINE static void add(const BackwardParams& params, u32 place, const Patch& patch) {
    if (place == kNowhere) return;
    float* to = lanes_part(params, place);
    FOVEATE_UNROLL for (int i = 0; i < kValues; i += kAtOnce) {
      add_to<kAtOnce>(to + i * kWarpSize, patch.values + i);
    }
  }

  // One warp rounds each patch into the gradient.
  template <class Element>
  FOVEATE_INLINE static void finish(const BackwardParams& params) {
    const u32 place = warp_in_grid(), strip = place / kShape.slabs();
    const u32 stream = strip / count_strips(params);
    if (stream >=
        params.walk.schedule.batches * params.walk.schedule.member_batches * params.query_heads)
      return;
    struct alignas(kAtOnce * sizeof(float)) Some {
      float values[kAtOnce];
    };
    const Some* from = reinterpret_cast<const Some*>(lanes_part(params, place));
    Patch patch;
    FOVEATE_UNROLL for (int i = 0; i < kValues; i += kAtOnce) {
      const Some some = from[i / kAtOnce * kWarpSize];
      FOVEATE_UNROLL for (int j = 0; j < kAtOnce; ++j) {
        patch.values[i + j] = some.values[j] * params.factor;
      }
    }
    const int first_column = place % kShape.slabs() * kSlabColumns;
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const u32 query = strip % count_strips(params) * kWarpRows + row_in_warp(row);
      if (query >= params.walk.schedule.keys) continue;
      Element* to = params.d_query.row<Element>(stream / params.query_heads,
                                                stream % params.query_heads, query);
      patch.template store_row<kShape.aligned_output != 0, kSlabColumns>(
          row, to + first_column, params.d_query.columns - first_column);
    }
  }

 private:
  static constexpr int kValues = kPatchEntries / kWarpSize,
                       kAtOnce = kShape.warps.portable() ? 1 : 4;

  FOVEATE_INLINE static u32 count_strips(const BackwardParams& params) {
    return ceil_div<u32>(params.walk.schedule.keys, kWarpRows);
  }
  FOVEATE_INLINE static float* lanes_part(const BackwardParams& params, u32 place) {
    return as_base(params.query_sums + i64{place} * kPatchEntries + kAtOnce * lane_index());
  }
};

}  // namespace foveate
