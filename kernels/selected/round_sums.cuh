// The fp32 sums of a backward launch over the choosers. Like QuerySums, they lie as lanes hold
// them.
#pragma once

#include "kernels/backward/places.cuh"

namespace foveate {

// The query's, for the bundles of one round. Each 8 rows are a band.
template <class Element, BackwardShape kShape>
struct BundleSums {
  static constexpr int kPatchColumns = lesser(kSlabColumns, kShape.head_size);
  using Patch = Accumulator<kPatchColumns>;

  struct Place {
    u32 bands[kThreadRows];
  };
  static constexpr u32 kNoBand = ~0U;
  FOVEATE_INLINE static Place nowhere() { return {kNoBand, kNoBand}; }

  FOVEATE_INLINE static Place place_of(const BackwardParams& params, const Task& task,
                                       const auto& columns, u32 first_column) {
    const RoundSums& sums = params.round_sums;
    const u32 first =
        (task.batch * params.query_heads + task.first_head) * sums.bands_in_group - sums.first_band;
    const auto band = [&](u32 row) {
      return row < params.walk.schedule.keys ? first + row / kFewestBundleRows : kNoBand;
    };
    return {band(columns.key_in(first_column)),
            kWholeStrips ? 0 : band(columns.key_in(first_column + kFewestBundleRows))};
  }

  FOVEATE_INLINE static void add(const BackwardParams& params, Place place, int slab,
                                 Patch& patch) {
    for_each_part(params, place, slab,
                  [&](float* to, int i) { add_to<kAtOnce>(to, patch.values + i); });
  }

  // One warp rounds each patch into the gradient, and clears it for the next round.
  FOVEATE_INLINE static void finish(const BackwardParams& params) {
    const RoundSums& sums = params.round_sums;
    const u32 band = warp_in_grid() / kShape.slabs() * 2, slab = warp_in_grid() % kShape.slabs();
    if (band >= sums.bands) return;
    Patch patch{};
    const Place place{band, band + 1};
    for_each_part(params, place, slab, [&](float* from, int i) {
      *reinterpret_cast<Part*>(patch.values + i) = __ldcs(reinterpret_cast<const Part*>(from));
    });
    if (!sums.is_last) {
      for_each_part(params, place, slab, [](float* to, int) { *reinterpret_cast<Part*>(to) = {}; });
    }
    patch.scale_rows({params.factor, params.factor});
    const u32 stream = (sums.first_band + band) / sums.bands_in_group,
              first_row = (sums.first_band + band) % sums.bands_in_group * kFewestBundleRows;
    const Bundles bundles = bundles_of<kShape>(params);
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int own = first_row + row_in_warp(row), first_column = slab * kSlabColumns;
      if (own >= params.walk.schedule.keys || !bundles.is_head(own)) continue;
      const auto [query, head, batch] =
          bundles.in_tensors({own, static_cast<int>(stream % params.query_heads),
                              static_cast<int>(stream / params.query_heads)});
      patch.template store_row<true, kPatchColumns>(
          row, params.d_query.row<Element>(batch, head, query) + first_column,
          params.d_query.columns - first_column);
    }
  }

 private:
  static constexpr bool kWholeStrips = kShape.bundle_rows >= kWarpRows;
  static constexpr int kAtOnce = kWholeStrips ? 4 : 2;
  using Part = Choose<kWholeStrips, float4, float2>;

  // Calls `visit(their place, the first one's index)` for a lane's values, kAtOnce at a time.
  FOVEATE_INLINE static void for_each_part(const BackwardParams& params, Place place, int slab,
                                           auto visit) {
    constexpr int kLast = kShape.slabs() - 1, kRows = kWholeStrips ? kWarpRows : kFewestBundleRows;
    FOVEATE_UNROLL for (int row = 0; row < (kWholeStrips ? 1 : kThreadRows); ++row) {
      if (place.bands[row] == kNoBand) continue;
      float* first = as_base(params.query_sums +
                             i64{place.bands[row]} * (kFewestBundleRows * kShape.head_size) +
                             (slab * kSlabColumns * kRows + kAtOnce * lane_index()));
      FOVEATE_UNROLL for (int i = 0; i < kPatchColumns / 2; i += 4) {
        const bool in_head = 2 * i < kShape.head_size - kLast * kSlabColumns || slab < kLast;
        if (in_head) visit(first + 2 * i * kRows, i + 2 * row);
      }
    }
  }
};

// The keys' and the values'. Each key head has a few copies, so that in deterministic mode no two
// tasks add to the same.
template <class Element, BackwardShape kShape>
struct ChosenKeySums {
  template <int kWidth>
  FOVEATE_INLINE static void add(const BackwardParams& params, const Task& task, int first_row,
                                 int first_column, const Accumulator<kWidth>& gradient) {
    const Schedule& schedule = params.walk.schedule;
    const RoundSums& sums = params.round_sums;
    const u32 sharing = schedule.heads_per_key_head, batches = schedule.member_batches;
    const u32 stream =
                  task.batch / batches * (schedule.heads / sharing) + task.first_head / sharing,
              member = task.batch % batches * sharing + task.first_head % sharing;
    const u32 strip = static_cast<u32>(task.first_query + first_row) / kWarpRows;
    if (strip >= count_strips(params)) return;
    float* first =
        lanes_part(params, stream, (member * sums.chunks_in_group + task.split) % sums.copies,
                   strip, first_column);
    FOVEATE_UNROLL for (int i = 0; i < kWidth / 2; i += 4) {
      add_to<4>(first + i * kWarpSize, gradient.values + i);
    }
  }

  // One warp rounds each square of 16. Where the keys are the values, both gradients are the keys'.
  FOVEATE_INLINE static void finish(const BackwardParams& params) {
    constexpr int kSquares = kShape.gradient_columns() / kWarpRows;
    const Schedule& schedule = params.walk.schedule;
    const int column = warp_in_grid() % kSquares * kWarpRows;
    const u32 number = warp_in_grid() / kSquares,
              heads = schedule.heads / schedule.heads_per_key_head;
    const u32 stream = number / count_strips(params), strip = number % count_strips(params);
    const bool of_value = column >= kShape.d_value_column(),
               joined = params.d_value.data == nullptr;
    if (stream >= schedule.batches / schedule.member_batches * heads || (joined && of_value))
      return;
    Accumulator<kWarpRows> square{};
    for (int copy = 0; copy < params.round_sums.copies; ++copy) {
      for (int side = 0; side <= int{joined}; ++side) {
        const float* from =
            lanes_part(params, stream, copy, strip, column + side * kShape.d_value_column());
        float part[kWarpRows / 2];
        load_latest<4>(from, part), load_latest<4>(from + 4 * kWarpSize, part + 4);
        FOVEATE_UNROLL for (int i = 0; i < kWarpRows / 2; ++i) square.values[i] += part[i];
      }
    }
    const StridedRows& to = of_value ? params.d_value : params.d_key;
    const int first_column = column - (of_value ? kShape.d_value_column() : 0);
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int key = strip * kWarpRows + row_in_warp(row);
      if (key >= schedule.queries) continue;
      square.store_row<true>(row,
                             to.row<Element>(stream / heads, stream % heads, key) + first_column,
                             to.columns - first_column);
    }
  }

 private:
  FOVEATE_INLINE static u32 count_strips(const BackwardParams& params) {
    return ceil_div<u32>(params.walk.schedule.queries, kWarpRows);
  }

  FOVEATE_INLINE static float* lanes_part(const BackwardParams& params, u32 stream, u32 copy,
                                          u32 strip, int first_column) {
    const i64 number =
        (i64{stream} * params.round_sums.copies + copy) * count_strips(params) + strip;
    return as_base(params.round_sums.keys +
                   (number * kShape.gradient_columns() + first_column) * kWarpRows +
                   4 * lane_index());
  }
};

}  // namespace foveate
