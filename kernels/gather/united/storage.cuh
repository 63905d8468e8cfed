// What the warps share where a task is several queries. Its rows are the heads of one query after
// those of another, and each warpgroup has 64 of them.
#pragma once

#include "kernels/gather/step_queue.cuh"

namespace foveate {

struct alignas(8) UnitedStep {
  int keys[kStepSlots];  // -1 in a slot without users.
  u32 users[kStepSlots];
  GatherTask task;
  int flags;
  bool local;  // Whether all its keys are.
};

template <class Element, GatherShape kShape>
struct UnitedStorage : StepQueue<UnitedStep, 5, kShape.stages()> {
  static constexpr int kRows = kShape.task_rows();
  static constexpr bool kDifferentiates = kShape.job == GatherJob::kDifferentiate;
  using At = Cursor<kShape.stages()>;
  using Tile = SharedTile<Element, kStepSlots, kShape.stage_columns()>;
  using Square = SharedTile<Element, kRows, kStepSlots>;

  Ring<kShape.stages()> tile_ring;
  Ring<1> query_ring;

  Maybe<kDifferentiates, Square> weights, d_scores;
  Maybe<kShape.has_d_out(), SharedTile<Element, kRows, kShape.padded_value_columns()>> d_out;
  SharedTile<Element, kRows, kShape.padded_columns()> query;
  Tile tiles[kShape.stages()];  // Keys and values in turn, in the order in which they are freed.

  // All threads call this.
  FOVEATE_INLINE void init(const GatherSchedule& schedule) {
    if (threadIdx.x == 0) {
      constexpr int kConsumers = kShape.warpgroups() * kGroupWarps;
      this->queue.init(kLoaders + kConsumers);
      tile_ring.init(kConsumers, kLoaders * kWarpSize);
      query_ring.init(kConsumers);
    }
    if (schedule.rows_in_tile() < kRows) {  // No copy will fill the other rows.
      query.clear();
      if constexpr (kShape.has_d_out()) d_out.clear();
    }
    fence_async_proxy();
    __syncthreads();
  }

  struct Stages {
    At keys, values;
  };
  // From the step's first stage. It leaves `at` on the last.
  FOVEATE_INLINE static Stages stages_from(At& at) {
    const At first = at;
    if constexpr (kShape.own_values) at.advance();
    return kShape.has_d_out() ? Stages{at, first} : Stages{first, at};
  }

  // The loaders' copies arrive by themselves, so the fence is the readers' task.
  FOVEATE_INLINE const Tile& await_tile(At at) {
    tile_ring.await(at);
    fence_async_proxy();
    return tiles[at.stage];
  }
};

// Which pairs of a thread's share of a step count.
struct KeptPairs {
  u32 bits;

  FOVEATE_INLINE static u32 bit_of(int row, int slot) { return 1U << (slot * kThreadRows + row); }
  FOVEATE_INLINE bool has(int row, int slot) const { return (bits & bit_of(row, slot)) != 0; }
};

// A thread's two rows in any task.
class UnitedRows {
 public:
  FOVEATE_INLINE UnitedRows(const GatherSchedule& schedule, int group)
      : schedule_(schedule), first_(group * kWarpgroupRows) {
    // A spare row follows the first query. Without any key it would slow its warp's softmax.
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int query = in_tile(row) / schedule.heads_in_tile();
      user_[row] = query < schedule.task_queries ? 1U << query : 1;
    }
  }

  FOVEATE_INLINE int first_of_group() const { return first_; }
  FOVEATE_INLINE int first_of_warp() const { return in_tile(0) - row_in_warp(0); }

  FOVEATE_INLINE TaskRow place(const GatherTask& task, int row) const {
    const u32 heads = schedule_.heads_in_tile();
    const int query = in_tile(row) / heads;
    TaskRow found(task, in_tile(row) % heads);
    found.real &= query < min(schedule_.task_queries, schedule_.queries - task.query);
    if (found.real) found.query += query;
    return found;
  }

  FOVEATE_INLINE KeptPairs kept_in(const UnitedStep& step) const {
    KeptPairs kept{0};
    FOVEATE_UNROLL for (int slot = 0; slot < kStepSlots / kQuad; slot += 2) {
      const uint2 users = *reinterpret_cast<const uint2*>(step.users + column_in_tile(slot));
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        if ((users.x & user_[row]) != 0) kept.bits |= kept.bit_of(row, slot);
        if ((users.y & user_[row]) != 0) kept.bits |= kept.bit_of(row, slot + 1);
      }
    }
    asm volatile("" : "+r"(kept.bits));  // So that it is made while the matmuls run.
    return kept;
  }

 private:
  FOVEATE_INLINE int in_tile(int row) const { return first_ + row_in_group(row); }

  const GatherSchedule& schedule_;
  int first_;
  u32 user_[kThreadRows];
};

}  // namespace foveate
