// On Hopper, one warp draws the tasks and queues their steps. It runs ahead, so nobody waits for
// its trips to global memory.
#pragma once

#include "kernels/tile/ring.cuh"
#include "kernels/walk/member_walk.cuh"

namespace foveate {

template <class Step>
class StepQueue {
  static constexpr int kLength = 4;

 public:
  static constexpr int kRuns = Step::kRuns;
  using At = Cursor<kLength>;

  FOVEATE_INLINE void init(int readers = 1) { ring_.init(readers); }

  // A whole warp calls this. Lane `run` holds that run's `start`, and any `picks` of that run of
  // rows.
  FOVEATE_INLINE void push(At& at, const Task& task, int flags, int start, u32 picks = 0) {
    Barrier& queued = ring_.claim(at);
    if (lane_index() < Step::kRuns) steps_[at.stage].columns.starts[lane_index()] = start;
    if constexpr (Step::kPicks > 0) {
      if (lane_index() < Step::kPicks) steps_[at.stage].picks[lane_index()] = picks;
    }
    __syncwarp();
    if (lane_index() == 0) {
      tasks_[at.stage] = task;
      steps_[at.stage].flags = flags;
      queued.arrive();
    }
    __syncwarp();
    at.advance();
  }

  FOVEATE_INLINE void pop(At& at, Task& task, Step& step) {
    ring_.await(at);
    task = tasks_[at.stage];
    step = steps_[at.stage];
    ring_.release(at);
    at.advance();
  }

  // The same, for a whole warp.
  FOVEATE_INLINE void pop_for_warp(At& at, Task& task, Step& step) {
    ring_.await(at);
    task = tasks_[at.stage];
    step = steps_[at.stage];
    __syncwarp();
    ring_.release_for_warp(at);
    at.advance();
  }

 private:
  Task tasks_[kLength];
  Step steps_[kLength];
  Ring<kLength> ring_;
};

// Every task draws once, so the last draw wraps the counter to zero for the next launch. Where
// tasks wait for earlier ones, each block draws its first too: it may not be running yet.
template <WalkShape kShape>
FOVEATE_INLINE u32 draw_ticket(const Walk& walk) {
  const u32 drawn_first = kShape.in_order ? gridDim.x : 0;
  u32 drawn = 0;
  if (lane_index() == 0) drawn = atomicInc(walk.tickets, drawn_first + walk.schedule.tasks - 1);
  return gridDim.x - drawn_first + uniform(drawn);
}

// The warp calls `begin(task)` as soon as a task is known, and skips it if that returns false.
template <WalkShape kShape, class Queue, class Begin>
FOVEATE_INLINE void run_scheduler(const Walk& walk, Queue& queue, Begin begin) {
  typename Queue::At at;
  for (u32 ticket = kShape.in_order ? draw_ticket<kShape>(walk) : blockIdx.x;
       ticket < walk.schedule.tasks;
       ticket = walk.tickets == nullptr ? ticket + gridDim.x : draw_ticket<kShape>(walk)) {
    Choose<kShape.one_tile, MemberWalk<kShape>, TaskWalk<kShape>> steps(walk, ticket);
    if (!steps.exists() || !begin(steps.task())) continue;
    // Each step is held back until it is known whether it is the task's last.
    for (typename TaskWalk<kShape>::Move held{};;) {
      const Task task = steps.task();
      const auto next = steps.next();
      const int last = next.is(Step::kStop) ? Step::kLastOfTask : 0;
      if (!next.is(Step::kFirstOfTask)) queue.push(at, task, held.flags | last, held.start);
      if (last != 0) break;
      held = next;
    }
  }
  queue.push(at, {}, Step::kStop, 0);
}

}  // namespace foveate
