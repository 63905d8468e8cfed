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

  FOVEATE_INLINE static u32 strip_at(const BackwardParams& params, const Task& task,
                                     u32 first_query) {
    const u32 stream = task.batch * params.query_heads + task.first_head;
    const u32 strip = stream * count_strips(params) + first_query / kWarpRows;
    return first_query < params.walk.schedule.keys ? strip : kNowhere;
  }

  // Straight from the registers: shared memory has no bandwidth to spare.
  FOVEATE_INLINE static void add(const BackwardParams& params, u32 strip, int slab, Patch& patch) {
    if (strip == kNowhere) return;
    if constexpr (kShape.owns_queries != 0) return store(params, strip, slab, patch);
    float* to = lanes_part(params, strip, slab);
    FOVEATE_UNROLL for (int i = 0; i < kValues; i += kAtOnce) {
      if (exists(slab, i)) add_to<kAtOnce>(to + i * kWarpSize, patch.values + i);
    }
  }

  // One warp rounds each patch into the gradient.
  FOVEATE_INLINE static void finish(const BackwardParams& params) {
    const Schedule& schedule = params.walk.schedule;
    const u32 strip = warp_in_grid() / kShape.slabs(), slab = warp_in_grid() % kShape.slabs();
    const u32 streams = schedule.batches * schedule.member_batches * params.query_heads;
    if (strip >= streams * count_strips(params)) return;
    struct alignas(kAtOnce * sizeof(float)) Some {
      float values[kAtOnce];
    };
    const Some* from = reinterpret_cast<const Some*>(lanes_part(params, strip, slab));
    Patch patch;
    FOVEATE_UNROLL for (int i = 0; i < kValues; i += kAtOnce) {
      const Some some = exists(slab, i) ? from[i / kAtOnce * kWarpSize] : Some{};
      FOVEATE_UNROLL for (int j = 0; j < kAtOnce; ++j) patch.values[i + j] = some.values[j];
    }
    store(params, strip, slab, patch);
  }

 private:
  static constexpr int kValues = kPatchColumns / 2, kAtOnce = kShape.warps.portable() ? 1 : 4;

  FOVEATE_INLINE static void store(const BackwardParams& params, u32 strip, int slab,
                                   Patch& patch) {
    const u32 stream = strip / count_strips(params);
    const int first_column = slab * kSlabColumns;
    patch.scale_rows({params.factor, params.factor});
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const u32 query = strip % count_strips(params) * kWarpRows + row_in_warp(row);
      if (query >= params.walk.schedule.keys) continue;
      Element* to = params.d_query.row<Element>(stream / params.query_heads,
                                                stream % params.query_heads, query);
      patch.template store_row<kShape.aligned_output != 0, kPatchColumns>(
          row, to + first_column, params.d_query.columns - first_column);
    }
  }

  // Whether the head has the column of a lane's value.
  FOVEATE_INLINE static bool exists(int slab, int value) {
    constexpr int kLast = kShape.slabs() - 1;
    return 2 * value < kShape.head_size - kLast * kSlabColumns || slab < kLast;
  }
  FOVEATE_INLINE static u32 count_strips(const BackwardParams& params) {
    return ceil_div<u32>(params.walk.schedule.keys, kWarpRows);
  }
  FOVEATE_INLINE static float* lanes_part(const BackwardParams& params, u32 strip, int slab) {
    const int within = slab * kSlabColumns * kWarpRows + kAtOnce * lane_index();
    return as_base(params.query_sums + i64{strip} * (kShape.head_size * kWarpRows) + within);
  }
};

}  // namespace foveate
