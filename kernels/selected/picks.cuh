// The mask of a step of selected attention.
#pragma once

#include "kernels/params/lists.h"
#include "kernels/tile/user_functions.cuh"
#include "kernels/walk/steps.cuh"

namespace foveate {

// Gathered rows have one run to pick, and their query above its bit.
FOVEATE_INLINE int gathered_query(u32 picks) { return (picks & ~Chooser::kCut) >> 1; }

// As a consumer's warp has it.
template <class TileColumns>
struct OwnPicks : TileStep<TileColumns> {
  static constexpr int kRuns = TileColumns::kRuns, kRunSlots = TileColumns::kRunSlots;
  using Kept = KeptBits<kRuns * kRunSlots * kQuad>;

  // For each of a thread's rows, a bit for each run, and Chooser::kCut.
  u32 picks[kThreadRows];

  FOVEATE_INLINE Kept by_query(const Sight& sight, int batch, auto query_of) const {
    Kept kept = picked();
    if (!this->is(Step::kEvaluateMask)) return kept;
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      // Only a real query is cut.
      if ((picks[row] & Chooser::kCut) == 0) continue;
      kept.rows[row] &= before(sight.end(batch, query_of(row)));
      if (sight.window == 0) continue;
      const WindowKeys window = sight.window_of(batch, query_of(row));
      kept.rows[row] |= before(window.end) & ~before(window.first);
    }
    return kept;
  }

  FOVEATE_INLINE Kept by_key(const Lists& lists, int batch, const int (&keys)[kThreadRows]) const {
    Kept kept = picked();
    if (!this->is(Step::kEvaluateMask)) return kept;
    const Sight& sight = lists.sight;
#pragma unroll 1
    for (int run = 0; run < kRuns; ++run) {
      const int query = this->columns.key_in(run * kRunSlots * kQuad) / (kRunSlots * kQuad);
      if (query >= lists.sets.queries) break;
      const int end = sight.end(batch, query);
      const WindowKeys window = sight.window > 0 ? sight.window_of(batch, query) : WindowKeys{};
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        if (keys[row] >= end) kept.rows[row] &= ~slots_of(run);
        if (window.has(keys[row])) kept.rows[row] |= slots_of(run);
      }
    }
    return kept;
  }

 private:
  FOVEATE_INLINE static u32 slots_of(int run) { return lowest_bits(kRunSlots) << run * kRunSlots; }

  FOVEATE_INLINE u32 before(int key) const { return this->columns.real_slots(key); }

  FOVEATE_INLINE Kept picked() const {
    Kept kept{};
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      FOVEATE_UNROLL for (int run = 0; run < kRuns; ++run) {
        if ((picks[row] >> run & 1) != 0) kept.rows[row] |= slots_of(run);
      }
    }
    return kept;
  }
};

// As it lies in shared memory, for a tile of kRows in runs of kRunRows.
template <class TileColumns, int kRows, int kRunRows>
struct alignas(16) PickedStep : TileStep<TileColumns> {
  static constexpr int kPicks = kRows / kRunRows;
  u32 picks[kPicks];

  FOVEATE_INLINE OwnPicks<TileColumns> of_warp() const {
    constexpr u32 kAll = (1U << TileColumns::kRuns) - 1;
    const u32 first_row = (threadIdx.x - 128) / kWarpSize * kWarpRows % kRows;
    const u32 upper = picks[first_row / kRunRows],
              lower = kRunRows < kWarpRows ? picks[first_row / kRunRows + 1] : upper;
    int flags = this->flags;
    if (((upper | lower) & Chooser::kCut) != 0) {
      flags |= Step::kEvaluateMask;
    } else if (((upper | lower) & kAll) == 0) {
      flags |= Step::kNothingPicked;
    } else if ((upper & lower & kAll) != kAll) {
      flags |= Step::kSomePicked;
    }
    return {{{flags}, this->columns}, {upper, lower}};
  }
};

// Without runs of rows, it has no picks.
template <class TileColumns, int kRows, int kRunRows>
using StepFor =
    Choose<kRunRows == 0, TileStep<TileColumns>, PickedStep<TileColumns, kRows, kRunRows>>;

}  // namespace foveate
