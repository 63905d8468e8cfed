// Numbers the shares of each tile of the query's gradient, so that its fp32 sums need no launch to
// clear them and none to round them. The first share is stored, and the last starts from the sums
// and writes the gradient. Two spare warps do the waiting and the fences.
//
// By default a share draws its number a few steps ahead, and those in the middle add side by side.
// A block draws in the order of its steps, so no two wait for each other. In order, the numbers
// follow from the plan, and a share waits for all before it. Their tasks have earlier tickets.
#pragma once

#include "kernels/backward/query_sums.cuh"
#include "kernels/hw/signals.cuh"
#include "kernels/tile/ring.cuh"

namespace foveate {

template <class Element>
struct alignas(16) Share {
  // With none of these, a step has no queries.
  enum Role { kStores = 1, kAdds = 2, kResumes = 4, kFinishes = 8, kStop = 16 };

  int role;
  u32 place;          // The tile's, among the batons and the sums.
  Element* gradient;  // Its first row.
  int rows;           // Those of the gradient from there on.
};

template <class Element, BackwardShape kShape>
class Relay {
  static constexpr int kLength = 3;
  using Sums = QuerySums<Element, kShape>;
  using Own = Share<Element>;

 public:
  using At = Cursor<kLength>;

  FOVEATE_INLINE void init() {
    ring_.init(1);
    for (Barrier& added : added_) added.init(4 * kShape.warpgroups);
  }

  // The consumers' warps call these three.
  FOVEATE_INLINE void await(At at) { ring_.await(at); }
  FOVEATE_INLINE const Own& share(At at) const { return shares_[at.stage]; }
  FOVEATE_INLINE void note_added(At at) { added_[at.stage].arrive_once(); }

  // One warp lets the queue's steps add their shares.
  template <class Queue>
  FOVEATE_INLINE void grant(const BackwardParams& params, Queue& queue) {
    typename Queue::At queue_at;
    for (At at;; at.advance()) {
      Task task;
      TileStep<Columns<kShape.tile_columns, kShape.run_columns>> step;
      queue.pop_for_warp(queue_at, task, step);
      Barrier& granted = ring_.claim(at);
      Own& share = shares_[at.stage];
      const u32 first_query = step.columns.starts[0];
      int role = step.is(Step::kStop) ? Own::kStop : 0;
      if (role == 0 && first_query < params.walk.schedule.keys) {
        role = await_turn(params, task, first_query, share);
      }
      if (lane_index() == 0) share.role = role, granted.arrive();
      if (step.is(Step::kStop)) return;
    }
  }

  // One thread tells the other blocks of each share that is added.
  FOVEATE_INLINE void report(const BackwardParams& params) {
    for (At at;; at.advance()) {
      ring_.await(at);
      const int role = shares_[at.stage].role;
      u64* const progress = &params.batons[shares_[at.stage].place].progress;
      if (role == Own::kStop) return;
      added_[at.stage].wait(at.lap);
      ring_.release(at);
      if ((role & (Own::kStores | Own::kAdds)) != 0) signal(progress, Baton::kOneAdded);
    }
  }

  // Before the launch. A warp takes a word of the plan, and each lane one of its tiles of queries.
  FOVEATE_INLINE static void begin(const BackwardParams& params) {
    const Plan& plan = params.walk.plan;
    const u32 words = plan.tiling.words_per_row();
    const u32 stream = warp_in_grid() / words, word = warp_in_grid() % words;
    if (stream >= Sums::count_streams(params)) return;
    const int batch = stream / params.query_heads, head = stream % params.query_heads;
    Baton baton{};
    for (int first = 0; first < plan.tiling.query_tiles; first += kWarpSize) {
      const int own = first + lane_index();
      const u32 kept =
          own < plan.tiling.query_tiles ? plan.word(batch, head, 1, own, word).kept : 0;
      if (!__any_sync(kAllLanes, kept != 0)) continue;
      u32 rows = 0;
      FOVEATE_UNROLL for (int bit = 0; bit < kTilesPerWord; ++bit) {
        const u32 keeping = __ballot_sync(kAllLanes, (kept >> bit & 1) != 0);
        if (lane_index() == bit) rows = keeping;
      }
      if (rows == 0) continue;
      if (baton.shares == 0) baton.lowest = first + __ffs(rows) - 1;
      baton.shares += __popc(rows), baton.highest = first + highest_bit(rows);
    }
    const u32 tile = word * kTilesPerWord + lane_index();
    const bool exists = tile < plan.tiling.key_tiles;
    if (exists) params.batons[i64{stream} * plan.tiling.key_tiles + tile] = baton;
    for (u32 unmet = __ballot_sync(kAllLanes, exists && baton.shares == 0); unmet != 0;
         unmet &= unmet - 1) {
      clear_gradient(params, batch, head, word * kTilesPerWord + __ffs(unmet) - 1);
    }
  }

 private:
  FOVEATE_INLINE static void clear_gradient(const BackwardParams& params, int batch, int head,
                                            int tile) {
    for (int row = 0; row < params.walk.plan.tiling.keys_in(tile); ++row) {
      Element* to = params.d_query.row<Element>(batch, head, tile * kShape.tile_columns + row);
      for (int column = lane_index(); column < params.d_query.columns; column += kWarpSize) {
        to[column] = {};
      }
    }
  }

  // Fills in all but the role, which it returns.
  FOVEATE_INLINE static int await_turn(const BackwardParams& params, const Task& task,
                                       u32 first_query, Own& share) {
    const u32 tile = first_query / kShape.tile_columns;
    const u32 place =
        (task.batch * params.query_heads + task.first_head) * params.walk.plan.tiling.key_tiles +
        tile;
    Baton& baton = params.batons[place];
    const u32 shares = baton.shares;
    u32 number = 0;
    if constexpr (kShape.in_order) number = shares_above(params.walk.plan, task, tile, baton);
    int role = 0;
    if (lane_index() == 0) {
      share = {0, place, params.d_query.row<Element>(task.batch, task.first_head, first_query),
               static_cast<int>(params.walk.schedule.keys - first_query)};
      u64 progress = 0;
      if constexpr (!kShape.in_order) number = progress = read_signals_and_add(&baton.progress, 1);
      const bool last = number == shares - 1;
      const u32 awaited = kShape.in_order || last ? number : lesser(number, 1U);
      while (progress / Baton::kOneAdded < awaited) progress = read_signals(&baton.progress);
      role = last ? Own::kFinishes | (number > 0 ? Own::kResumes : 0)
                  : (number > 0 ? Own::kAdds : Own::kStores);
    }
    return uniform(role);
  }

  // Of later tiles of keys than the task's.
  FOVEATE_INLINE static u32 shares_above(const Plan& plan, const Task& task, u32 tile,
                                         const Baton& baton) {
    const int own = static_cast<u32>(task.first_query) / kShape.tile_rows();
    if (baton.highest - baton.lowest == baton.shares - 1) return baton.highest - own;
    u32 count = 0;
    for (int row = baton.highest - lane_index(); row > own; row -= kWarpSize) {
      const TileWord word = plan.word(task.batch, task.first_head, 1, row, tile / kTilesPerWord);
      count += word.kept >> tile % kTilesPerWord & 1;
    }
    return __reduce_add_sync(kAllLanes, count);
  }

  Own shares_[kLength];
  Ring<kLength> ring_;
  Barrier added_[kLength];
};

}  // namespace foveate
