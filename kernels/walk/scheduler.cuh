// One warp draws tasks, reads their rows of the plan and queues their steps. It runs ahead, so
// nobody waits for its trips to global memory.
#pragma once

#include "kernels/params/walk.h"
#include "kernels/walk/steps.cuh"

namespace foveate {

struct WalkShape {
  int tile_queries, tile_keys;
  bool packs_and_splits, has_members, may_have_list;
};

template <WalkShape kShape>
class Scheduler {
 public:
  FOVEATE_INLINE Scheduler(const Walk& walk, StepQueue& queue) : walk_(walk), queue_(queue) {}

  // One lane calls `prefetch(task)` as soon as a task is known.
  template <class Prefetch>
  FOVEATE_INLINE void run(Prefetch prefetch) {
    for (u32 ticket = blockIdx.x; ticket < walk_.schedule.tasks; ticket = next_ticket()) {
      const Task task = begin_task(ticket);
      if (kShape.may_have_list && splits() == 0) continue;
      if (elected()) prefetch(task);
      queue_task(task);
    }
    queue_.push(at_, {}, {0, Step::kStop});
  }

 private:
  // Every task draws once, so the last draw wraps the counter to zero for the next launch.
  FOVEATE_INLINE u32 next_ticket() const {
    if (walk_.tickets == nullptr) return walk_.schedule.tasks;
    u32 drawn = 0;
    if (lane_index() == 0) drawn = atomicInc(walk_.tickets, walk_.schedule.tasks - 1);
    return gridDim.x + uniform(drawn);
  }

  // Groups of streams follow each other. Within a group, the longest tasks come first.
  FOVEATE_INLINE Task begin_task(u32 ticket) {
    const Schedule& schedule = walk_.schedule;
    const u32 splits = kShape.packs_and_splits ? schedule.splits : 1;
    const u32 heads_per_stream = kShape.has_members ? schedule.member_heads : packed_heads();
    const u32 streams_per_batch = schedule.heads / heads_per_stream;
    const u32 ranks = kShape.may_have_list ? schedule.ranks() : schedule.query_tiles;
    const u32 number = ticket / splits, its_stream = number / ranks;
    const bool last = its_stream >= schedule.last_group;
    const u32 first_stream =
        last ? schedule.last_group : its_stream - its_stream % schedule.streams_per_group;
    const u32 streams = last ? schedule.batches * streams_per_batch - first_stream
                             : min(schedule.streams_per_group, schedule.last_group - first_stream);
    const u32 within = number - first_stream * ranks;
    const u32 stream = first_stream + within % streams, rank = within / streams;

    Task task;
    task.batch = stream / streams_per_batch;
    task.first_head = stream % streams_per_batch * heads_per_stream;
    const Plan& plan = walk_.plan;
    const Piece piece =
        kShape.may_have_list && schedule.parts > 0
            ? walk_.piece(task.batch, task.first_head, rank)
            : Piece{plan.ranked(plan.tiling.first_row(task.batch, task.first_head), rank), 0, 1};
    task.first_query = piece.tile * kShape.tile_queries;
    if constexpr (kShape.may_have_list) {
      task.split =
          piece.splits > 1 ? static_cast<int>(stream * schedule.parts + rank) : Task::kWhole;
      others_to_pass_ = piece.split, listed_splits_ = piece.splits;
    } else {
      others_to_pass_ = task.split = ticket % splits;
    }
    return task;
  }

  // Each step is held back until it is known whether it is the task's last.
  FOVEATE_INLINE void queue_task(Task task) {
    const Schedule& schedule = walk_.schedule;
    // A task without tiles takes one step past the last key, which yields its zeros.
    held_ = {schedule.keys, Step::kFirstOfTask | Step::kEvaluateMask};
    held_task_ = task;
    const u32 members = kShape.has_members ? schedule.member_batches * schedule.member_heads : 1;
    for (u32 left = members; left > 0; --left) {
      queue_steps(task);
      if (++task.first_head % schedule.member_heads == 0) {
        task.first_head -= schedule.member_heads, ++task.batch;
      }
    }
    held_.flags |= Step::kLastOfTask;
    queue_.push(at_, held_task_, held_);
  }

  // Last keys first: under most masks they score highest, so the maximum settles early.
  FOVEATE_INLINE void queue_steps(const Task& task) {
    const int keys = walk_.schedule.keys;
    const int query_tile = static_cast<u32>(task.first_query) / kShape.tile_queries;
    const StoredBits& stored = walk_.stored_bits;
    int slot = (walk_.plan.tiling.first_row(task.batch, task.first_head) + query_tile) *
               stored.tiles_per_row;
    const int slots_end = slot + stored.tiles_per_row;
    for (int top = walk_.plan.tiling.words_per_row() - 1; top >= 0; top -= kWarpSize) {
      const TileWord mine = read_word(task, query_tile, top - lane_index());
      for (u32 lanes = __ballot_sync(kAllLanes, mine.kept != 0); lanes != 0; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        const u32 full = __shfl_sync(kAllLanes, mine.full, lane);
        for (u32 kept = __shfl_sync(kAllLanes, mine.kept, lane); kept != 0;) {
          const int bit = highest_bit(kept);
          kept ^= 1U << bit;
          const int first_key = ((top - lane) * kTilesPerWord + bit) * kShape.tile_keys;
          const bool partial = (full >> bit & 1) == 0;
          int masking = partial || keys - first_key < kShape.tile_keys ? Step::kEvaluateMask : 0;
          if (partial && slot < slots_end) masking = Step::kStoredBits | slot++ << Step::kFlagBits;
          if constexpr (kShape.packs_and_splits || kShape.may_have_list) {
            if (others_to_pass_-- > 0) continue;  // Splits take the kept tiles in turn.
            others_to_pass_ = splits() - 1;
          }
          const bool first = held_.first_key == keys;
          if (!first) queue_.push(at_, held_task_, held_);
          held_ = {first_key, (first ? Step::kFirstOfTask : 0) | masking};
          held_task_ = task;
        }
      }
    }
  }

  FOVEATE_INLINE TileWord read_word(const Task& task, int query_tile, int index) const {
    if (index < 0) return {};
    return walk_.plan.word(task.batch, task.first_head, packed_heads(), query_tile, index);
  }

  FOVEATE_INLINE int splits() const {
    return kShape.may_have_list ? listed_splits_ : walk_.schedule.splits;
  }

  FOVEATE_INLINE int packed_heads() const {
    return kShape.packs_and_splits ? walk_.schedule.packed_heads : 1;
  }

  const Walk& walk_;
  StepQueue& queue_;
  StepQueue::At at_;
  Step held_;
  Task held_task_;
  int listed_splits_, others_to_pass_;
};

}  // namespace foveate
