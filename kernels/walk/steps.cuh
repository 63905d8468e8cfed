// What the scheduler tells the loader.
#pragma once

#include "kernels/tile/columns.cuh"
#include "kernels/tile/ring.cuh"

namespace foveate {

// One tile of queries against its keys, or against one split's share of them.
struct alignas(16) Task {
  static constexpr int kWhole = -1;
  int batch, first_head;
  int first_query;  // The number of its first row, which a RowOrder may turn into another query.
  int split;        // From a task list: kWhole, or which part of the launch takes its sums.
};

struct Step {
  // A partial tile has either stored bits or a mask to evaluate.
  enum Flag { kFirstOfTask = 1, kLastOfTask = 2, kStoredBits = 4, kEvaluateMask = 8, kStop = 16 };
  static constexpr int kFlagBits = 5;  // Above them lies the slot of the stored bits.
  int flags;

  FOVEATE_INLINE bool is(int any_of) const { return (flags & any_of) != 0; }
  FOVEATE_INLINE int slot() const { return flags >> kFlagBits; }
};

// One tile of keys.
template <class TileColumns>
struct alignas(8) TileStep : Step {
  TileColumns columns;

  FOVEATE_INLINE TileStep for_warp() const { return {{uniform(flags)}, columns}; }
};

template <class TileColumns>
class StepQueue {
  static constexpr int kLength = 4;
  using Step = TileStep<TileColumns>;

 public:
  using At = Cursor<kLength>;

  FOVEATE_INLINE void init() { ring_.init(1); }

  // A whole warp calls this. Lane `run` holds that run's `start`.
  FOVEATE_INLINE void push(At& at, const Task& task, int flags, int start) {
    Barrier& queued = ring_.claim(at);
    if (lane_index() < TileColumns::kRuns) steps_[at.stage].columns.starts[lane_index()] = start;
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

 private:
  Task tasks_[kLength];
  Step steps_[kLength];
  Ring<kLength> ring_;
};

}  // namespace foveate
