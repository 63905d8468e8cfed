// The query's gradient, when the pass over the keys makes it too: each step adds its share in fp32.
//
// The scores' gradients go through shared memory, which transposes them and joins the two
// warpgroups' keys. Each warpgroup then makes one 64 x 64 patch of the step's share.
#pragma once

#include "kernels/backward/storage.cuh"
#include "kernels/tile/matmul.cuh"

namespace foveate {

template <class Element, BackwardShape kShape>
struct QuerySums {
  using Patch = Accumulator<kSlabColumns>;
  static constexpr bool kSplitsQueries = kShape.tile_columns > kSlabColumns;  // Or else the head.

  // A patch lies in memory as its threads hold it: [warp][four values of eight][lane].
  FOVEATE_INLINE static float* warps_part(const BackwardParams& params, i64 patch, int warp) {
    return params.query_sums + patch * kPatchEntries + warp % 4 * (kPatchEntries / 4);
  }

  FOVEATE_INLINE static u32 count_tiles(const BackwardParams& params) {
    return ceil_div<u32>(params.walk.schedule.keys, kShape.tile_columns);
  }

  BackwardStorage<Element, kShape>& storage;
  int warp;
  Cursor<2> at;

  // Two buffers need no barrier to be freed: passing one's barrier shows that the other is read.
  FOVEATE_INLINE void publish(const RegisterTile<Element, kShape.tile_columns>& d_scores) {
    storage.d_scores[at.stage].write_warp_rows(warp * kWarpRows, d_scores);
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) storage.d_scores_written[at.stage].arrive();
  }

  FOVEATE_INLINE void start(Patch& patch) {
    const int group = warp / 4;
    storage.d_scores_written[at.stage].wait(at.lap);
    start_matmul<Element, kShape.tile_rows(), true, true>(
        patch, storage.d_scores[at.stage].by_rows(kSplitsQueries ? group : 0),
        storage.row_products.by_rows(kSplitsQueries ? 0 : group), false);
    at.advance();
  }

  // Patches lie in the order of the queries, so each warp of a gathered step has its own place.
  FOVEATE_INLINE void add(const BackwardParams& params, const Task& task, const auto& columns,
                          const Patch& patch) const {
    const u32 query = columns.key_in((kSplitsQueries ? warp : warp % 4) * kWarpRows);
    if (query >= params.walk.schedule.keys) return;
    const i64 stream = i64{task.batch} * params.query_heads + task.first_head;
    const i64 tile = stream * count_tiles(params) + query / kShape.tile_columns;
    const u32 strip = query % kShape.tile_columns / kWarpRows;
    // It takes the room of the warp's rows in both slabs.
    constexpr int kHalf = kPatchEntries / 8;
    const auto half = [&](int slab) { return storage.staging.slabs[slab][warp * kWarpRows]; };
    const auto write = [&] {
      FOVEATE_UNROLL for (int i = 0; i < 8; ++i) {
        const float* four = patch.values + 4 * i;
        reinterpret_cast<float4*>(half(i / 4))[i % 4 * kWarpSize + lane_index()] = {
            four[0], four[1], four[2], four[3]};
      }
    };
    send_from_warp(write, [&] {
      float* to = warps_part(params, 2 * tile + (kSplitsQueries ? strip : warp) / 4, strip);
      FOVEATE_UNROLL for (int slab = 0; slab < 2; ++slab) {
        bulk_add(to + slab * kHalf, half(slab), kHalf * sizeof(float));
      }
    });
  }

  // One block of 128 threads rounds each patch into the gradient.
  FOVEATE_INLINE static void finish(const BackwardParams& params) {
    Patch patch;
    const auto* from =
        reinterpret_cast<const float4*>(warps_part(params, blockIdx.x, threadIdx.x / kWarpSize));
    FOVEATE_UNROLL for (int i = 0; i < 8; ++i) {
      const float4 four = from[i * kWarpSize + lane_index()];
      float* to = patch.values + 4 * i;
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
    patch.scale_rows({params.factor, params.factor});
    const u32 tiles = count_tiles(params), group = blockIdx.x % 2, stream = blockIdx.x / 2 / tiles;
    const u32 first_query = blockIdx.x / 2 % tiles * kShape.tile_columns +
                            (kSplitsQueries ? group * kWarpgroupRows : 0);
    const int first_column = kSplitsQueries ? 0 : group * kSlabColumns;
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const u32 query = first_query + threadIdx.x / kWarpSize * kWarpRows + row_in_warp(row);
      if (query >= params.walk.schedule.keys) continue;
      Element* to = params.d_query.row<Element>(stream / params.query_heads,
                                                stream % params.query_heads, query);
      patch.template store_row<kShape.aligned_output != 0, kSlabColumns>(
          row, to + first_column, params.d_query.columns - first_column);
    }
  }
};

}  // namespace foveate
