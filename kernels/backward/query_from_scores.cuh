// The second launch of stored_scores.h. A task is a tile of queries, and a step a block of keys.
// One warp finds and loads the steps, and each of the others has a strip of the queries.
#pragma once

#include "kernels/params/stored_scores.h"
#include "kernels/tile/matmul.cuh"
#include "kernels/walk/scheduler.cuh"

namespace foveate {

// The plan's tiles are kRunQueries wide.
template <class Element, int kHeadSize, int kRunQueries, bool kAlignedOutput>
class QueryFromScores {
  static constexpr FromScoresShape kShape{kHeadSize};
  static constexpr int kKeys = StoredScores::kKeys, kStrips = kShape.kStrips;
  static constexpr int kStages = kShape.stages();
  using At = Cursor<kStages>;

 public:
  // All threads call this.
  FOVEATE_INLINE void run(const FromScoresParams& params) {
    static_assert(sizeof(QueryFromScores) <= kShape.shared_bytes());
    if (threadIdx.x == 0) ring_.init(kStrips);
    fence_async_proxy();
    __syncthreads();
    await_earlier_kernels();
    const int warp = warp_index();
    warp == kStrips ? load_tasks(params) : multiply(params, warp);
  }

 private:
  // A task's end has a stage to itself, so a task may have no steps.
  enum Kind { kStep, kEndOfTask, kStop };
  struct alignas(16) Note {
    int kind;
    Coordinates first_query;
  };

  struct Scores {
    MatrixDescriptor first;
    FOVEATE_INLINE UnswizzledDescriptor<StoredScores::offset_of(0, 8)> step(int index) const {
      return {first.advanced(StoredScores::offset_of(16 * index, 0))};
    }
  };

  FOVEATE_INLINE void load_tasks(const FromScoresParams& params) {
    const Schedule& schedule = params.walk.schedule;
    At at;
    for (u32 ticket = blockIdx.x; ticket < schedule.tasks;
         ticket = draw_ticket<WalkShape{}>(params.walk)) {
      const Place place = schedule.place(ticket, schedule.query_tiles, 1, schedule.round);
      const int tile = schedule.query_tiles - 1 - place.rank;
      const Coordinates task{tile * kShape.kQueries, place.first_head, place.batch};
      for (int first = 0; first * kKeys < schedule.keys; first += kWarpSize) {
        const u32 own = written_strips(params.walk, task, (first + lane_index()) * kKeys);
        for (u32 left = __ballot_sync(kAllLanes, own != 0); left != 0; left &= left - 1) {
          const int lane = __ffs(left) - 1;
          load_step(params, task, first + lane, __shfl_sync(kAllLanes, own, lane), at);
          at.advance();
        }
      }
      send(at, {kEndOfTask, task});
    }
    send(at, {kStop, {}});
  }

  // A bit for each.
  FOVEATE_INLINE static u32 written_strips(const Walk& walk, Coordinates task, int key) {
    if (key >= walk.schedule.keys) return 0;
    const auto kept_in = [&](int word) {
      return walk.plan.word(task.batch, task.head, 1, key / walk.plan.tiling.tile_queries, word)
          .kept;
    };
    const u32 first = task.row, end = lesser(task.row + kShape.kQueries, walk.schedule.queries);
    const u32 first_run = first / kRunQueries, last_run = (end - 1) / kRunQueries;
    const u32 runs = __funnelshift_r(kept_in(first_run / kTilesPerWord),
                                     kept_in(last_run / kTilesPerWord), first_run);
    u32 strips = 0;
    FOVEATE_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      const u32 query = first + strip * kWarpRows;
      if (query < end) strips |= (runs >> (query / kRunQueries - first_run) & 1) << strip;
    }
    return strips;
  }

  FOVEATE_INLINE void load_step(const FromScoresParams& params, Coordinates task, int key_block,
                                u32 written, At at) {
    constexpr u32 kBytes = StoredScores::kBytes, kAllStrips = (1 << kStrips) - 1;
    const Schedule& schedule = params.walk.schedule;
    Barrier& loaded = ring_.claim(at);
    auto& strips = scores_[at.stage];
    if (written != kAllStrips) clear(strips, ~written & kAllStrips);
    if (!elected()) return;
    notes_[at.stage].kind = kStep;
    const u8* from = params.stored.first_block(task.batch * schedule.heads + task.head, key_block) +
                     i64{task.row / kWarpRows} * kBytes;
    loaded.expect(__popc(written) * kBytes);
    while (written != 0) {
      const int first = __ffs(written) - 1, count = __ffs(~(written >> first)) - 1;
      bulk_load_once(strips[first], from + first * kBytes, count * kBytes, loaded);
      written &= ~lowest_bits(first + count);
    }
    keys_[at.stage].load(params.keys,
                         {key_block * kKeys, task.head / schedule.heads_per_key_head, task.batch},
                         loaded);
  }

  FOVEATE_INLINE static void clear(auto& strips, u32 which) {
    for (; which != 0; which &= which - 1) {
      for (int i = lane_index(); i < StoredScores::kBytes / sizeof(int4); i += kWarpSize) {
        strips[__ffs(which) - 1][i] = {};
      }
    }
    fence_async_proxy();
    __syncwarp();
  }

  FOVEATE_INLINE void send(At& at, Note note) {
    Barrier& sent = ring_.claim(at);
    if (elected()) notes_[at.stage] = note, sent.arrive();
    at.advance();
  }

  FOVEATE_INLINE void multiply(const FromScoresParams& params, int warp) {
    const auto release = [&](At at) { __syncwarp(), ring_.release_for_warp(at); };
    const auto await_kind = [&](At at) { return ring_.await(at), uniform(notes_[at.stage].kind); };
    for (At at;; at.advance()) {
      Accumulator<kHeadSize> gradient;
      gradient.clear();
      int kind = await_kind(at);
      if (kind == kStop) return;
      for (; kind == kStep; kind = await_kind(at)) {
        const Scores scores{MatrixDescriptor::at(shared_address(scores_[at.stage][warp / 4 * 4]),
                                                 StoredScores::offset_of(8, 0))};
        start_matmul<Element, kKeys, true, true>(gradient, scores, keys_[at.stage].by_rows(), true);
        await_matmul<0>(gradient);
        release(at), at.advance();
      }
      const Coordinates task = notes_[at.stage].first_query;
      release(at);
      gradient.scale_rows({params.factor, params.factor});
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        const int query = task.row + warp * kWarpRows + StoredScores::query_at(row_in_warp(row));
        if (query >= params.walk.schedule.queries) continue;
        gradient.template store_row<kAlignedOutput>(
            row, params.d_query.row<Element>(task.batch, task.head, query), params.d_query.columns);
      }
    }
  }

  SharedTile<Element, kKeys, kHeadSize> keys_[kStages];
  int4 scores_[kStages][kStrips][StoredScores::kBytes / sizeof(int4)];
  Note notes_[kStages];
  Ring<kStages> ring_;
};

}  // namespace foveate
