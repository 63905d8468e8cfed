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
  using Place = u32;  // A strip.
  static constexpr u32 kNowhere = ~0U;
  FOVEATE_INLINE static Place nowhere() { return kNowhere; }

  FOVEATE_INLINE static u32 count_streams(const BackwardParams& params) {
    return params.walk.schedule.batches * params.walk.schedule.member_batches * params.query_heads;
  }

  FOVEATE_INLINE static u32 strip_at(const BackwardParams& params, const Task& task,
                                     u32 first_query) {
    const u32 stream = task.batch * params.query_heads + task.first_head;
    const u32 strip = stream * count_strips(params) + first_query / kWarpRows;
    return first_query < params.walk.schedule.keys ? strip : kNowhere;
  }

  FOVEATE_INLINE static Place place_of(const BackwardParams& params, const Task& task,
                                       const auto& columns, u32 first_column) {
    return strip_at(params, task, columns.key_in(first_column));
  }

  FOVEATE_INLINE static void add(const BackwardParams& params, u32 strip, int slab, Patch& patch) {
    if (strip == kNowhere) return;
    if constexpr (kShape.owns_queries != 0) return round_strip(params, strip, slab, patch);
    add(params.query_sums, strip, slab, patch);
  }

  // Straight from the registers: shared memory has no bandwidth to spare.
  FOVEATE_INLINE static void add(float* sums, u32 strip, int slab, const Patch& patch) {
    for_each_part(sums, strip, slab,
                  [&](float* to, int i) { add_to<kAtOnce>(to, patch.values + i); });
  }
  FOVEATE_INLINE static void store(float* sums, u32 strip, int slab, const Patch& patch) {
    const float* from = patch.values;
    for_each_part(sums, strip, slab, [&](float* to, int i) {
      store_global(to, {from[i], from[i + 1], from[i + 2], from[i + 3]});
    });
  }
  FOVEATE_INLINE static void load(float* sums, u32 strip, int slab, Patch& patch) {
    for_each_part(sums, strip, slab,
                  [&](float* from, int i) { load_latest<kAtOnce>(from, patch.values + i); });
  }

  // Into the gradient, whose row at `first_row` has `rows` - 1 more behind it.
  FOVEATE_INLINE static void round(const BackwardParams& params, Element* first_row, int rows,
                                   int slab, Patch& patch) {
    const int first_column = slab * kSlabColumns;
    patch.scale_rows({params.factor, params.factor});
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      if (row_in_warp(row) >= rows) continue;
      patch.template store_row<
          kShape.aligned_output != 0,
          kShape.head_size % kPatchColumns == 0 && !kShape.warps.portable() ? 16 : kPatchColumns>(
          row, first_row + row_in_warp(row) * params.d_query.strides[2] + first_column,
          params.d_query.columns - first_column);
    }
  }

  // One warp rounds each patch into the gradient.
  FOVEATE_INLINE static void finish(const BackwardParams& params) {
    const u32 strip = warp_in_grid() / kShape.slabs(), slab = warp_in_grid() % kShape.slabs();
    if (strip >= count_streams(params) * count_strips(params)) return;
    Patch patch{};
    load(params.query_sums, strip, slab, patch);
    round_strip(params, strip, slab, patch);
  }

  FOVEATE_INLINE static float* lanes_part(float* sums, u32 strip, int first_column) {
    const int within = first_column * kWarpRows + kAtOnce * lane_index();
    return as_base(sums + i64{strip} * (kShape.head_size * kWarpRows) + within);
  }

 private:
  static constexpr int kValues = kPatchColumns / 2, kAtOnce = kShape.warps.portable() ? 1 : 4;

  FOVEATE_INLINE static void round_strip(const BackwardParams& params, u32 strip, int slab,
                                         Patch& patch) {
    const u32 stream = strip / count_strips(params),
              query = strip % count_strips(params) * kWarpRows;
    round(params,
          params.d_query.row<Element>(stream / params.query_heads, stream % params.query_heads,
                                      query),
          params.walk.schedule.keys - query, slab, patch);
  }

  // Calls `visit(their place, the first one's index)` for a lane's values, kAtOnce at a time.
  template <class Visit>
  FOVEATE_INLINE static void for_each_part(float* sums, u32 strip, int slab, Visit visit) {
    constexpr int kLast = kShape.slabs() - 1;
    float* first = lanes_part(sums, strip, slab * kSlabColumns);
    FOVEATE_UNROLL for (int i = 0; i < kValues; i += kAtOnce) {
      const bool in_head = 2 * i < kShape.head_size - kLast * kSlabColumns || slab < kLast;
      if (in_head) visit(first + i * kWarpSize, i);
    }
  }

  FOVEATE_INLINE static u32 count_strips(const BackwardParams& params) {
    return ceil_div<u32>(params.walk.schedule.keys, kWarpRows);
  }
};

}  // namespace foveate
