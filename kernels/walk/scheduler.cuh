// One warp draws tasks, reads their rows of the plan and queues their steps. It runs ahead, so
// nobody waits for its trips to global memory.
#pragma once

#include "kernels/params/walk.h"
#include "kernels/walk/kept_tiles.cuh"
#include "kernels/walk/steps.cuh"

namespace foveate {

struct WalkShape {
  int tile_queries, tile_keys, run_keys;
  bool packs_and_splits, has_members, may_have_list;
};

template <WalkShape kShape>
class Scheduler {
  using TileColumns = Columns<kShape.tile_keys, kShape.run_keys>;
  using Queue = StepQueue<TileColumns>;

 public:
  FOVEATE_INLINE Scheduler(const Walk& walk, Queue& queue) : walk_(walk), queue_(queue) {}

  // One lane calls `prefetch(task)` as soon as a task is known.
  template <class Prefetch>
  FOVEATE_INLINE void run(Prefetch prefetch) {
    for (u32 ticket = blockIdx.x; ticket < walk_.schedule.tasks; ticket = ticket_after(ticket)) {
      const Task task = begin_task(ticket);
      if (kShape.may_have_list && splits() == 0) continue;
      if (elected()) prefetch(task);
      queue_task(task);
    }
    queue_.push(at_, {}, Step::kStop, 0);
  }

 private:
  // Every task draws once, so the last draw wraps the counter to zero for the next launch.
  FOVEATE_INLINE u32 ticket_after(u32 ticket) const {
    if (walk_.tickets == nullptr) return ticket + gridDim.x;
    u32 drawn = 0;
    if (lane_index() == 0) drawn = atomicInc(walk_.tickets, walk_.schedule.tasks - 1);
    return gridDim.x + uniform(drawn);
  }

  FOVEATE_INLINE Task begin_task(u32 ticket) {
    const Schedule& schedule = walk_.schedule;
    const u32 splits = kShape.packs_and_splits ? schedule.splits : 1;
    const u32 heads_per_stream = kShape.has_members ? schedule.member_heads : packed_heads();
    Task task;
    if constexpr (kShape.may_have_list) {
      const Assignment assigned = walk_.assignment(ticket, heads_per_stream);
      task = {assigned.batch, assigned.first_head, assigned.piece.tile * kShape.tile_queries,
              assigned.piece.splits > 1 ? assigned.part : Task::kWhole};
      others_to_pass_ = assigned.piece.split, listed_splits_ = assigned.piece.splits;
    } else {
      const Place place = schedule.place(ticket / splits, schedule.query_tiles, heads_per_stream);
      others_to_pass_ = ticket % splits;
      task = {place.batch, place.first_head, walk_.tile_at(place) * kShape.tile_queries,
              others_to_pass_};
    }
    return task;
  }

  // Each step is held back until it is known whether it is the task's last.
  FOVEATE_INLINE void queue_task(Task task) {
    const Schedule& schedule = walk_.schedule;
    // A task without tiles takes one step past the last key, which yields its zeros.
    held_flags_ = Step::kFirstOfTask | Step::kEvaluateMask, held_start_ = schedule.keys;
    held_task_ = task;
    const u32 members = kShape.has_members ? schedule.member_batches * schedule.member_heads : 1;
    for (u32 left = members; left > 0; --left) {
      queue_steps(task);
      if (++task.first_head % schedule.member_heads == 0) {
        task.first_head -= schedule.member_heads, ++task.batch;
      }
    }
    queue_.push(at_, held_task_, held_flags_ | Step::kLastOfTask, held_start_);
  }

  FOVEATE_INLINE void queue_steps(const Task& task) {
    const int keys = walk_.schedule.keys;
    const int query_tile = static_cast<u32>(task.first_query) / kShape.tile_queries;
    const StoredBits& stored = walk_.stored_bits;
    int slot = (walk_.plan.tiling.first_row(task.batch, task.first_head) + query_tile) *
               stored.tiles_per_row;
    const int slots_end = slot + stored.tiles_per_row;
    const auto read_word = [&](int index) {
      return walk_.plan.word(task.batch, task.first_head, packed_heads(), query_tile, index);
    };
    for_each_step(walk_.plan.tiling.words_per_row(), read_word, TileColumns::kRuns, kShape.run_keys,
                  keys, [&](int start, bool partial, bool ragged) {
                    int masking = partial || ragged ? Step::kEvaluateMask : 0;
                    if (partial && slot < slots_end) {
                      masking = Step::kStoredBits | slot++ << Step::kFlagBits;
                    }
                    hold(task, start, masking);
                  });
  }

  FOVEATE_INLINE void hold(const Task& task, int start, int masking) {
    if constexpr (kShape.packs_and_splits || kShape.may_have_list) {
      if (others_to_pass_-- > 0) return;  // Splits take the steps in turn.
      others_to_pass_ = splits() - 1;
    }
    const bool first = uniform(held_start_) == walk_.schedule.keys;
    if (!first) queue_.push(at_, held_task_, held_flags_, held_start_);
    held_flags_ = (first ? Step::kFirstOfTask : 0) | masking, held_start_ = start;
    held_task_ = task;
  }

  FOVEATE_INLINE int splits() const {
    return kShape.may_have_list ? listed_splits_ : walk_.schedule.splits;
  }

  FOVEATE_INLINE int packed_heads() const {
    return kShape.packs_and_splits ? walk_.schedule.packed_heads : 1;
  }

  const Walk& walk_;
  Queue& queue_;
  typename Queue::At at_;
  int held_flags_, held_start_;
  Task held_task_;
  int listed_splits_, others_to_pass_;
};

}  // namespace foveate
