// Clears the query's fp32 sums before they are added to, and rounds them afterwards. As launches of
// their own, those would take a fifth of a short pass, so two idle warps of each block do them.
//
// Nobody waits for a block that may not have started: whoever runs draws the chunks to clear, and a
// helper stops when its block does. A last launch rounds what is left.
#pragma once

#include "kernels/hw/sm90_copy.cuh"
#include "kernels/params/backward.h"
#include "kernels/walk/steps.cuh"

namespace foveate {

template <class Element, BackwardShape kShape>
class QueryUpkeep {
 public:
  static constexpr bool kSplitsQueries = kShape.tile_columns > kSlabColumns;  // Or else the head.
  // A strip is one warp's 16 rows of a patch, as it holds them: [four values of eight][lane].
  static constexpr int kStrips = kWarpgroupRows / kWarpRows,
                       kStripEntries = kPatchEntries / kStrips;

  FOVEATE_INLINE static u32 count_tiles(const BackwardParams& params) {
    return ceil_div<u32>(params.walk.schedule.keys, kShape.tile_columns);
  }

  FOVEATE_INLINE void init() { tasks_ = 0, closing_ = false; }

  // The loader calls this before it claims the room for a task's rows. It got that room for the
  // task before, so the consumers had begun the one before that, and seen the third last arrive.
  // A split tile does not count, which leaves its stream to the last launch.
  FOVEATE_INLINE void begin_task(const BackwardParams& params, const Task& task) {
    const QuerySumsParams& sums = params.query_sums;
    u32& third_last = recent_[tasks_ % kLag];
    if (tasks_++ >= kLag && third_last != kNone) count_release(sums.tasks_finished(third_last));
    const u32 stream = stream_of(params, task);
    third_last = task.split == Task::kWhole ? stream : kNone;
    while (!acquire_if_reached(sums.chunks_cleared(stream), sums.chunks_per_stream()))
      __nanosleep(100);
  }

  FOVEATE_INLINE void close() { closing_ = true; }

  FOVEATE_INLINE void help(const BackwardParams& params, u32 helper) const {
    const QuerySumsParams& sums = params.query_sums;
    clear(sums);
    const u32 strips_per_stream = sums.patches_per_stream * kStrips;
    u32 strip = helper;
    for (u32 ready = 0; strip < sums.streams * strips_per_stream && !uniform(closing_);) {
      if (strip < ready) {
        round_strip<16>(params, strip);
        strip += sums.helpers;
      } else if (const u32 stream = strip / strips_per_stream;
                 __all_sync(kAllLanes, acquire_if_reached(sums.tasks_finished(stream),
                                                          sums.tasks_per_stream))) {
        ready = (stream + 1) * strips_per_stream;
      } else {
        __nanosleep(1000);
      }
    }
    if (lane_index() == 0) *sums.next_strip(helper) = strip;
  }

  // One warp to each strip.
  FOVEATE_INLINE static void round_the_rest(const BackwardParams& params) {
    const u32 strip = warp_in_grid();
    if (strip >= *params.query_sums.next_strip(strip % params.query_sums.helpers)) {
      round_strip<kSlabColumns>(params, strip);
    }
  }

 private:
  static constexpr u32 kLag = 3, kNone = ~0U;

  FOVEATE_INLINE static u32 stream_of(const BackwardParams& params, const Task& task) {
    if (params.query_sums.streams == 1) return 0;
    return static_cast<u32>(task.batch * params.query_heads + task.first_head) /
           params.walk.schedule.member_heads;
  }

  FOVEATE_INLINE static void clear(const QuerySumsParams& sums) {
    for (;;) {
      const u32 chunk = uniform(lane_index() == 0 ? atomicAdd(sums.chunks_drawn(), 1) : 0);
      const u32 stream = chunk / sums.chunks_per_stream();
      if (stream >= sums.streams) return;
      const u32 first = chunk % sums.chunks_per_stream() * sums.kPatchesPerChunk;
      auto* to = reinterpret_cast<float4*>(
          sums.patches + i64{stream * sums.patches_per_stream + first} * kPatchEntries);
      const u32 count =
          lesser<u32>(sums.kPatchesPerChunk, sums.patches_per_stream - first) * (kPatchEntries / 4);
#pragma unroll 4
      for (u32 at = lane_index(); at < count; at += kWarpSize) to[at] = {};
      __threadfence();
      __syncwarp();
      if (lane_index() == 0) count_release(sums.chunks_cleared(stream));
    }
  }

  // A helper has registers for few columns at once.
  template <int kAtOnce>
  FOVEATE_INLINE static void round_strip(const BackwardParams& params, u32 strip) {
    const u32 tile = strip / (2 * kStrips), stream = tile / count_tiles(params);
    const u32 query = tile % count_tiles(params) * kShape.tile_columns +
                      strip % (kShape.tile_columns / kWarpRows) * kWarpRows + row_in_warp(0);
    const int first_column = kSplitsQueries ? 0 : strip / kStrips % 2 * kSlabColumns;
    Element* to = params.d_query.row<Element>(stream / params.query_heads,
                                              stream % params.query_heads, query) +
                  first_column;
    const auto* from =
        reinterpret_cast<const float4*>(params.query_sums.patches + i64{strip} * kStripEntries) +
        lane_index();
#pragma unroll 1
    for (int first = 0; first < kSlabColumns; first += kAtOnce, from += kAtOnce / 8 * kWarpSize) {
      Accumulator<kAtOnce> some;
      FOVEATE_UNROLL for (int i = 0; i < kAtOnce / 8; ++i) {
        const float4 four = __ldcg(from + i * kWarpSize);
        float* own = some.values + 4 * i;
        own[0] = four.x, own[1] = four.y, own[2] = four.z, own[3] = four.w;
      }
      some.scale_rows({params.factor, params.factor});
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        if (query + 8 * row >= params.walk.schedule.keys) continue;
        some.template store_row<kShape.aligned_output != 0, kAtOnce>(
            row, to + 8 * row * params.d_query.strides[2] + first,
            params.d_query.columns - first_column - first);
      }
    }
  }

  u32 tasks_, recent_[kLag];
  volatile bool closing_;
};

}  // namespace foveate
