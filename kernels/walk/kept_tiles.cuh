#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/plan.h"

namespace foveate {

// A whole warp goes through the kept tiles of a row of a plan, whose words `read_word(index)`
// gives. The last keys come first: under most masks they score highest, so the maximum settles
// early. With `upwards` they come last, and a step is one run.
class KeptTiles {
 public:
  struct Runs {
    int start;  // In lane `run`, that run's, in ascending order. A missing run starts at the end.
    bool any, partial;
    bool ragged;  // Not every column is a key.
  };

  FOVEATE_INLINE explicit KeptTiles(int words = 0, bool upwards = false)
      : index_(words), words_(words), upwards_(upwards) {}

  // The plan's tiles are runs, and a step takes the next `runs` that are kept.
  template <class ReadWord>
  FOVEATE_INLINE Runs next(ReadWord read_word, int runs, int run_keys, int keys) {
    if (runs > 1 && find_word(read_word)) {
      // Most steps take neighbours, and each instruction here slows a consumer's warp.
      const int bit = highest_bit(word_.kept) + 1 - runs;
      const u32 taken = lowest_bits(runs) << max(bit, 0);
      if ((word_.kept & taken) == taken) {
        const int first = (index_ * kTilesPerWord + bit) * run_keys;
        word_.kept ^= taken;
        return {first + lane_index() % runs * run_keys, true, (word_.full & taken) != taken,
                keys - first < runs * run_keys};
      }
    }
    Runs step{keys};
    int gathered = 0;
#pragma unroll 1
    for (; gathered < runs && find_word(read_word); ++gathered) {
      const int bit = upwards_ ? __ffs(word_.kept) - 1 : highest_bit(word_.kept);
      const int start = (in_row(index_) * kTilesPerWord + bit) * run_keys;
      word_.kept ^= 1U << bit;
      const int later = __shfl_up_sync(kAllLanes, step.start, 1);
      step = {runs == 1 || lane_index() == 0 ? start : later, true,
              step.partial || (word_.full >> bit & 1) == 0, step.ragged || keys - start < run_keys};
    }
    step.ragged |= gathered < runs;
    return step;
  }

  // Takes the full tiles that lie right before the latest in its word, and counts them.
  FOVEATE_INLINE int take_full_before(u32 latest) {
    const int bit = latest % kTilesPerWord;
    const int count = __clz(~__funnelshift_r(0, word_.kept & word_.full, bit));
    word_.kept &= lowest_bits(bit - count);
    return count;
  }

 private:
  FOVEATE_INLINE int in_row(int index) const { return upwards_ ? words_ - 1 - index : index; }

  template <class ReadWord>
  FOVEATE_INLINE bool find_word(ReadWord read_word) {
    while (word_.kept == 0 && index_ > 0) {
      const int own = index_ - 1 - lane_index();
      const TileWord mine = own < 0 ? TileWord{} : read_word(in_row(own));
      const int lane = __ffs(__ballot_sync(kAllLanes, mine.kept != 0) | 1U << 31) - 1;
      word_ = {__shfl_sync(kAllLanes, mine.kept, lane), __shfl_sync(kAllLanes, mine.full, lane)};
      index_ -= lane + 1;
    }
    return word_.kept != 0;
  }

  int index_, words_;
  bool upwards_;
  TileWord word_{};  // What is left of it.
};

}  // namespace foveate
