// Spare warps clear the query's sums just ahead of the tasks, and round them just behind, so that
// both hide behind the matmuls and mostly meet L2.
//
// Lots to clear are drawn in order, so a block waits only for keepers that are running. Nobody
// waits for rounding: `foveate_finish_query` does what is left.
#pragma once

#include "kernels/backward/query_sums.cuh"
#include "kernels/hw/signals.cuh"

namespace foveate {

template <class Element, BackwardShape kShape>
class SumsKeeper {
 public:
  FOVEATE_INLINE void init() { latest_ = cleared_ = released_ = stopped_ = 0; }

  // The scheduler's warp calls this before it queues a task.
  FOVEATE_INLINE void await_cleared(const BackwardParams& params, const Task& task) {
    if (params.query_sums.ahead >= params.query_sums.strips) return;
    const u32 end = head_of(params, task) + params.walk.schedule.member_heads;
    if (end > latest_) signal_to_block(latest_, end);
    while (signal_from_block(cleared_) < end) __nanosleep(kNap / 8);
  }

  // The loader calls these two. Once a task's step is released, all earlier tasks have added.
  FOVEATE_INLINE void note_released(const BackwardParams& params, const Task& task) {
    signal_to_block(released_, head_of(params, task));
  }
  FOVEATE_INLINE void stop() { signal_to_block(stopped_, 1); }

  // Each keeper's warp calls this. An idle lap is short, since consumers share its issue slots.
  FOVEATE_INLINE void run(const BackwardParams& params, int keeper) {
    const QuerySumsTable& table = params.query_sums;
    if (table.ahead >= table.strips) return;
    Progress& own = progress_[keeper];
    const auto number = [&] { return blockIdx.x * kKeepersPerBlock + keeper; };
    own = {table.ahead, table.ahead, 0, 0, 0, number()};
    if (keeper == 0) signal_to_block(cleared_, table.ahead / Sums::count_strips(params));
    for (; uniform(signal_from_block(stopped_)) == 0; __syncwarp()) {
      const u32 latest = uniform(signal_from_block(latest_)) * Sums::count_strips(params);
      const u32 wanted = round_up(lesser(latest + table.ahead, table.strips), kStripsInBatch);
      if (own.drawn < wanted) {
        own.drawn = clear_lot(table);
      } else if (keeper == 0 && own.cleared < wanted) {
        find_cleared(params, wanted, own);
      } else if (const u32 head = uniform(signal_from_block(released_));
                 table.finishers > 0 && head != own.released) {
        pass_batches(params, head, own, keeper == 1);
      } else if (const u32 strip = own.next; is_complete(table, strip, own)) {
        finish(params, strip);
        own.next = strip + table.finishers;
      } else {
        __nanosleep(kNap);
      }
    }
    if (table.finishers > 0 && lane_index() == 0) table.finished_to[number()] = own.next;
  }

 private:
  using Sums = QuerySums<Element, kShape>;
  // The strips that one keeper clears at once.
  static constexpr u32 kLot = kShape.slabs() == 1 ? 8 : 4;
  static constexpr u32 kNap = 800;  // Nanoseconds.

  // All lanes write the same values. There are no registers for them.
  struct Progress {
    u32 drawn, cleared;    // The strips after its latest lot, and after all that it knows are done.
    u32 released;          // What it last saw of that signal.
    u32 passed, complete;  // The batches that this block, and that all blocks, have left behind.
    u32 next;              // The strip that it will round.
  };

  FOVEATE_INLINE static u32 head_of(const BackwardParams& params, const Task& task) {
    return task.batch * params.query_heads + task.first_head;
  }

  // Returns the strip after it.
  FOVEATE_INLINE static u32 clear_lot(const QuerySumsTable& table) {
    const u32 first =
        table.ahead + kLot * uniform(lane_index() == 0 ? atomicAdd(table.lots_drawn, 1) : 0);
    if (first < round_up(table.strips, kStripsInBatch)) {
      float* lot = table.sums + i64{first} * Sums::kStripEntries + 4 * lane_index();
#pragma unroll 4
      for (int at = 0; at < kLot * Sums::kStripEntries; at += 4 * kWarpSize) {
        store_global(lot + at, {});
      }
      __syncwarp();
      if (lane_index() == 0) count_for_grid(table.lots_cleared + first / kStripsInBatch);
    }
    return first + kLot;
  }

  FOVEATE_INLINE void find_cleared(const BackwardParams& params, u32 wanted, Progress& own) {
    const u32 first = own.cleared / kStripsInBatch, batch = first + lane_index();
    const bool whole =
        batch < wanted / kStripsInBatch &&
        signal_from_grid(params.query_sums.lots_cleared + batch) == kStripsInBatch / kLot;
    const u32 strips = (first + __clz(__brev(__ballot_sync(kAllLanes, !whole)))) * kStripsInBatch;
    __syncwarp();
    own.cleared = strips;
    signal_to_block(cleared_, strips / Sums::count_strips(params));
  }

  FOVEATE_INLINE static void pass_batches(const BackwardParams& params, u32 head, Progress& own,
                                          bool tells) {
    const Schedule& schedule = params.walk.schedule;
    const u32 heads = schedule.group_of(head / schedule.member_heads) * schedule.member_heads;
    const u32 passed = heads * Sums::count_strips(params) / kStripsInBatch;
    for (u32 batch = own.passed + lane_index(); tells && batch < passed; batch += kWarpSize) {
      count_for_grid(params.query_sums.blocks_past + batch);
    }
    __syncwarp();
    own.released = head, own.passed = passed;
  }

  FOVEATE_INLINE static bool is_complete(const QuerySumsTable& table, u32 strip, Progress& own) {
    const u32 batch = strip / kStripsInBatch;
    if (batch >= own.complete && batch < own.passed &&
        __all_sync(kAllLanes, signal_from_grid(table.blocks_past + batch) == gridDim.x)) {
      own.complete = batch + 1;
    }
    return batch < own.complete;
  }

  // With few registers, loads would wait for L2 one by one. So these bring the strip to L1 first.
  FOVEATE_INLINE void finish(const BackwardParams& params, u32 strip) {
    constexpr int kSector = 32 / sizeof(float);
    const float* sums = params.query_sums.sums + i64{strip} * Sums::kStripEntries;
    FOVEATE_UNROLL for (int at = 0; at < Sums::kStripEntries; at += kSector * kWarpSize) {
      start_copy(unread_[lane_index()], sums + at + kSector * lane_index());
    }
    await_copies();
    __syncwarp();
    Sums::template finish<16>(params, strip);
  }

  // These three count heads of queries, through all batches.
  u32 latest_;    // The end of the furthest task.
  u32 cleared_;   // The end of those whose sums are cleared.
  u32 released_;  // That of the latest task whose first step was released.
  u32 stopped_;
  Progress progress_[kKeepersPerBlock];
  float unread_[kWarpSize];
};

}  // namespace foveate
