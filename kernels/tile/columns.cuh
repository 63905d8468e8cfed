// Which keys a tile's columns are: one run of consecutive keys, or several gathered ones.
#pragma once

#include "kernels/expr/functor.cuh"
#include "kernels/tile/register_tile.cuh"

namespace foveate {

template <int kColumns, int kRunColumns>
struct Columns {
  static constexpr int kRuns = kColumns / kRunColumns, kRunSlots = kRunColumns / kQuad;
  int starts[kRuns];  // Ascending multiples of kRunColumns. A missing run starts at the end.

  FOVEATE_INLINE static Columns none(int keys) {
    Columns columns;
    FOVEATE_UNROLL for (int& start : columns.starts) start = keys;
    return columns;
  }

  FOVEATE_INLINE void prepend(int start) {
    FOVEATE_UNROLL for (int run = kRuns - 1; run > 0; --run) starts[run] = starts[run - 1];
    starts[0] = start;
  }

  // Whether every column is a key.
  FOVEATE_INLINE bool complete(int keys) const { return keys - starts[kRuns - 1] >= kRunColumns; }

  // The key in the thread's slot `first + slot`, where `first` is even.
  FOVEATE_INLINE Key<kRunColumns> key(int slot, int first = 0) const {
    Key<kRunColumns> found{starts[0], first * kQuad + column_in_tile(slot)};
    FOVEATE_UNROLL for (int run = 1; run < kRuns; ++run) {
      if (first + slot >= run * kRunSlots) found = {starts[run], found.offset - kRunColumns};
    }
    return found;
  }

  // A bit for each of the thread's slots that holds a key.
  FOVEATE_INLINE u32 real_slots(int keys) const {
    u32 bits = 0;
    FOVEATE_UNROLL for (int run = 0; run < kRuns; ++run) {
      bits |= lowest_bits(slots_before(min(keys - starts[run], kRunColumns))) << run * kRunSlots;
    }
    return bits;
  }
};

}  // namespace foveate
