// Which keys a tile's columns are: one run of consecutive keys, or several gathered ones.
#pragma once

#include "kernels/expr/functor.cuh"
#include "kernels/params/plan.h"
#include "kernels/tile/register_tile.cuh"

namespace foveate {

// Room for a bit for each of a thread's slots in a row.
template <int kColumns>
using SlotBits = Choose<kColumns / kQuad <= 32, u32, u64>;

template <int kColumns, int kRunColumns>
struct Columns {
  static constexpr int kRuns = kColumns / kRunColumns, kRunSlots = kRunColumns / kQuad;
  int starts[kRuns];  // Ascending multiples of kRunColumns. A missing run starts at the end.

  // The key in the thread's slot `first + slot`, where `first` is even. If `slot` can reach into
  // another run, `first` starts one: the compiler then sees which slots share their run.
  FOVEATE_INLINE Key<kRunColumns> key(int slot, int first = 0) const {
    Key<kRunColumns> found{starts[0], first * kQuad + column_in_tile(slot)};
    FOVEATE_UNROLL for (int run = 1; run < kRuns; ++run) {
      if (first + slot - slot % kRunSlots >= run * kRunSlots) {
        found = {starts[run], found.offset - kRunColumns};
      }
    }
    return found;
  }

  FOVEATE_INLINE u32 key_in(u32 column) const {
    int start = starts[0];
    FOVEATE_UNROLL for (int run = 1; run < kRuns; ++run) {
      if (column >= run * kRunColumns) start = starts[run];
    }
    return start + column % kRunColumns;
  }

  FOVEATE_INLINE bool are_consecutive() const {
    bool all = true;
    FOVEATE_UNROLL for (int run = 1; run < kRuns; ++run) {
      all &= starts[run] - starts[0] == run * kRunColumns;
    }
    return all;
  }

  // A bit for each of the thread's slots that holds a key.
  FOVEATE_INLINE SlotBits<kColumns> real_slots(int keys) const {
    SlotBits<kColumns> bits = 0;
    FOVEATE_UNROLL for (int run = 0; run < kRuns; ++run) {
      const int slots = slots_before(min(keys - starts[run], kRunColumns));
      bits |= SlotBits<kColumns>{lowest_bits(slots)} << run * kRunSlots;
      if constexpr (kRunSlots > 32) bits |= u64{lowest_bits(slots - 32)} << 32;
    }
    return bits;
  }
};

// A tile's rows are runs too.
template <RowOrder kOrder>
FOVEATE_INLINE auto runs_of_rows(u32 first_row) {
  Columns<kOrder.tile_rows, kOrder.run_rows()> runs;
  FOVEATE_UNROLL for (int run = 0; run < runs.kRuns; ++run) {
    runs.starts[run] = kOrder.query_of(first_row) + run * kOrder.line;
  }
  return runs;
}

}  // namespace foveate
