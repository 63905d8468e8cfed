// A launch is made of tasks, and a task of steps.
#pragma once

#include "kernels/tile/columns.cuh"

namespace foveate {

// One tile of queries against its keys, or against one split's share of them.
struct alignas(16) Task {
  static constexpr int kWhole = -1;
  int batch, first_head;
  int first_query;  // The number of its first row, which a RowOrder may turn into another query.
  union {
    int split;    // From a task list: kWhole, or which part of the launch takes its sums.
    int queries;  // Of a cut tile, which is never split.
  };
};

struct Step {
  // A partial tile has either stored bits or a mask to evaluate.
  enum Flag {
    kFirstOfTask = 1,
    kLastOfTask = 2,
    kStoredBits = 4,
    kEvaluateMask = 8,
    kStop = 16,
    kFarRows = 32,          // In the backward pass, the rows' terms have corrections.
    kIrregular = kFarRows,  // In 8 bits, the consumers' own mark. See narrowing.h.
    // In selected attention, which stores no bits: what a warp's rows have picked.
    kSomePicked = kStoredBits,
    kNothingPicked = 64,
    kRaggedRows = 128  // From Hopper's loader, if `has_ragged_rows`.
  };
  static constexpr int kFlagBits = 8;  // Above them lies the slot of the stored bits.
  int flags;

  FOVEATE_INLINE bool is(int any_of) const { return (flags & any_of) != 0; }
  FOVEATE_INLINE int slot() const { return flags >> kFlagBits; }
};

// One tile of keys.
template <class TileColumns>
struct alignas(8) TileStep : Step {
  static constexpr int kRuns = TileColumns::kRuns, kPicks = 0;
  TileColumns columns;

  FOVEATE_INLINE TileStep of_warp() const { return *this; }
};

template <bool kAtOnce = false, class Own>
FOVEATE_INLINE Own with_uniform_flags(Own step) {
  step.flags = uniform<kAtOnce>(step.flags);
  return step;
}

}  // namespace foveate
