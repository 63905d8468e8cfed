// Exact top-k, one block to each row. Histograms find the k-th rank digit by digit, and a last
// sweep writes what lies above it, and the first of its ties, in the order of the row.
//
// After the first digit, those still in the running move to shared memory if they fit. Then a long
// row is read only twice.
#pragma once

#include "kernels/hw/memory.cuh"
#include "kernels/params/indexer.h"

namespace foveate {

// In a sweep each warp takes a stretch of the row, as four runs of four entries to a lane.
constexpr int kSelectWarps = kSelectThreads / kWarpSize, kRuns = 4, kRunLength = 4 * kWarpSize;
constexpr int kStretch = kRuns * kRunLength, kSweep = kSelectWarps * kStretch;
constexpr int kDigitBits = 12, kDigits = 1 << kDigitBits, kShortlist = kSweep;

using Ranks = u32[kRuns][4];  // 0 where there is no candidate.

FOVEATE_INLINE u32 position_of(u32 stretch, int run, int i = 0) {
  return stretch + run * kRunLength + 4 * lane_index() + i;
}

// Positions count from the 16-byte boundary before the first candidate.
struct WholeRow {
  const u32* bits;
  u32 begin, end;
  int first_index;
  bool has_absent;

  FOVEATE_INLINE void read(u32 stretch, Ranks& ranks) const {
    if (stretch >= begin && stretch + kStretch <= end) {
      FOVEATE_UNROLL for (int run = 0; run < kRuns; ++run) {
        const uint4 four = *reinterpret_cast<const uint4*>(bits + position_of(stretch, run));
        ranks[run][0] = rank(four.x), ranks[run][1] = rank(four.y);
        ranks[run][2] = rank(four.z), ranks[run][3] = rank(four.w);
      }
      return;
    }
    FOVEATE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
      const u32 at = position_of(stretch, i / 4, i % 4);
      const u32 inside = min(max(at, begin), end - 1);  // So that no load needs a branch.
      ranks[i / 4][i % 4] = rank(bits[inside]) & (at == inside ? ~0U : 0);
    }
  }
  FOVEATE_INLINE int index(u32 position) const { return first_index + position; }
  FOVEATE_INLINE u32 rank(u32 score) const {
    return has_absent && score == kAbsent ? 0 : rank_of(bit_cast<float>(score));
  }
};

struct Shortlist {
  alignas(16) u32 ranks[kShortlist];
  int indices[kShortlist];
  u32 end;

  FOVEATE_INLINE void read(u32 stretch, Ranks& to) const {
    FOVEATE_UNROLL for (int run = 0; run < kRuns; ++run) {
      const u32 at = position_of(stretch, run);
      const uint4 four = *reinterpret_cast<const uint4*>(ranks + at);
      const u32 values[] = {four.x, four.y, four.z, four.w};
      FOVEATE_UNROLL for (int i = 0; i < 4; ++i) to[run][i] = at + i < end ? values[i] : 0;
    }
  }
  FOVEATE_INLINE int index(u32 position) const { return indices[position]; }
};

// What is known of the k-th rank. If the row has fewer candidates, it becomes all zeros.
struct Cut {
  u32 prefix, known;  // Its first bits, and their mask.
  u32 wanted;         // How many are chosen among those that start so,
  u32 present;        // out of how many.

  FOVEATE_INLINE bool is_settled() const { return wanted == present || known == ~0U; }
  FOVEATE_INLINE u32 just_below() const { return max(prefix, 1U) - 1; }
};

class Selector {
 public:
  Shortlist shortlist;

  // Learns the digit that starts at bit `shift`.
  FOVEATE_INLINE Cut narrow(const auto& row, Cut cut, int shift) {
    constexpr int kEach = kDigits / kSelectThreads;
    FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) counts_[i * kSelectThreads + threadIdx.x] = 0;
    __syncthreads();
    if (threadIdx.x == 0) found_ = {};
    const u32 counters = shared_address(counts_);
    for (u32 stretch = warp_index() * kStretch; stretch < row.end; stretch += kSweep) {
      Ranks ranks;
      row.read(stretch, ranks);
      FOVEATE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
        const u32 rank = ranks[i / 4][i % 4];
        count_if(rank != 0 && (rank & cut.known) == cut.prefix,
                 counters + (rank >> shift & (kDigits - 1)) * sizeof(u32));
      }
    }
    __syncthreads();
    const u32 lowest = kDigits - kEach * (threadIdx.x + 1);
    u32 counts[kEach], mine = 0;
    FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) mine += counts[i] = counts_[lowest + i];
    const u32 through_mine = running_sum(mine);
    u32 above = through_mine - mine +
                over_warps({__shfl_sync(kAllLanes, through_mine, kWarpSize - 1), 0}, 0).earlier.x;
    FOVEATE_UNROLL for (int i = kEach - 1; i >= 0; above += counts[i--]) {
      if (above < cut.wanted && cut.wanted <= above + counts[i]) {
        found_ = {cut.prefix | (lowest + i) << shift, ~0U << shift, cut.wanted - above, counts[i]};
      }
    }
    __syncthreads();
    return found_;
  }

  // Calls `take(place, rank, index)` for all above `threshold` and the first `ties` that equal it.
  // Returns how many those were.
  template <class Take>
  FOVEATE_INLINE u32 compact(const auto& row, u32 threshold, u32 ties, Take take) {
    uint2 done{};  // Here x counts those above, and y those equal.
    for (u32 sweep = 0; sweep < row.end; sweep += kSweep) {
      const u32 stretch = sweep + warp_index() * kStretch;
      Ranks ranks = {};
      if (stretch < row.end) row.read(stretch, ranks);
      uint2 mine{};  // One byte to each run.
      FOVEATE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
        if (ranks[i / 4][i % 4] > threshold) mine.x += 1U << i / 4 * 8;
        if (ranks[i / 4][i % 4] == threshold) mine.y += 1U << i / 4 * 8;
      }
      const uint2 through_mine{running_sum(mine.x), ties > 0 ? running_sum(mine.y) : mine.y};
      const uint2 in_runs{__shfl_sync(kAllLanes, through_mine.x, kWarpSize - 1),
                          __shfl_sync(kAllLanes, through_mine.y, kWarpSize - 1)};
      // The sum of the bytes that `runs` marks with a 1.
      const auto sum = [](uint2 bytes, u32 runs, uint2 start) {
        return uint2{__dp4a(bytes.x, runs, start.x), __dp4a(bytes.y, runs, start.y)};
      };
      constexpr u32 kAllRuns = 0x01010101;
      const Totals totals = over_warps(sum(in_runs, kAllRuns, {}), sweep / kSweep % 2);
      const uint2 before_warp{done.x + totals.earlier.x, done.y + totals.earlier.y};
      FOVEATE_UNROLL for (int run = 0; run < kRuns; ++run) {
        const u32 own = 1U << 8 * run;
        uint2 before = sum({through_mine.x - mine.x, through_mine.y - mine.y}, own,
                           sum(in_runs, kAllRuns & (own - 1), before_warp));
        FOVEATE_UNROLL for (int i = 0; i < 4; ++i) {
          const u32 rank = ranks[run][i];
          if (rank > threshold || (rank == threshold && before.y < ties)) {
            take(before.x + min(before.y, ties), rank, row.index(position_of(stretch, run, i)));
          }
          before.x += rank > threshold, before.y += rank == threshold;
        }
      }
      done = {done.x + totals.all.x, done.y + totals.all.y};
    }
    return done.x + min(done.y, ties);
  }

 private:
  struct Totals {
    uint2 earlier, all;
  };

  // Two calls with no other barrier between them must use different buffers.
  FOVEATE_INLINE Totals over_warps(uint2 of_warp, int buffer) {
    const int warp = threadIdx.x / kWarpSize;
    if (lane_index() == 0) of_warps_[buffer][warp] = of_warp;
    __syncthreads();
    const uint2 one = lane_index() < kSelectWarps ? of_warps_[buffer][lane_index()] : uint2{};
    const auto total = [&](bool counts) {
      return uint2{__reduce_add_sync(kAllLanes, counts ? one.x : 0),
                   __reduce_add_sync(kAllLanes, counts ? one.y : 0)};
    };
    return {total(lane_index() < warp), total(true)};
  }

  alignas(16) u32 counts_[kDigits];
  uint2 of_warps_[2][kSelectWarps];
  Cut found_;
};
static_assert(sizeof(Selector) <= kSelectSharedBytes);

extern "C" __global__ void __launch_bounds__(kSelectThreads, 2)
    foveate_select(const __grid_constant__ SelectParams params) {
  extern __shared__ Selector shared[];
  Selector& selector = shared[0];
  await_earlier_kernels();
  const ScoreRows& scores = params.scores;
  const u32 tile = blockIdx.x / scores.tile_lists(), within = blockIdx.x % scores.tile_lists();
  const ListPlace first_list = scores.first_of(tile);
  if (within >= scores.lists_from(first_list)) return;
  const ListPlace own = scores.after(first_list, within);
  params.candidates.check_pages(params.pages, own.batch, own.query, threadIdx.x, kSelectThreads,
                                params.alarm);
  const Contest contest = params.candidates.contest(own.batch, own.query, params.rule);
  const KeySpan span = contest.contested;
  const u32* first = reinterpret_cast<const u32*>(scores.row(tile, within)) + span.begin;
  const int lead = reinterpret_cast<u64>(first) / sizeof(u32) % 4;
  const u32 length = span.size(), k = contest.places;
  const WholeRow whole{first - lead, static_cast<u32>(lead), length == 0 ? 0 : lead + length,
                       span.begin - lead, params.pages.table != nullptr};
  int* list = params.chosen + scores.number_of(own) * params.rule.width();
  int* chosen = list + contest.first.size();
  const u32 winners = min(length, k);
  contest.complete(list, params.rule.width(), winners, threadIdx.x, kSelectThreads);

  constexpr int kFirstShift = 32 - kDigitBits;
  Cut cut = length <= k ? Cut{} : selector.narrow(whole, {0, 0, k, 0}, kFirstShift);
  const auto finish = [&](const auto& row) {
#pragma unroll 1
    for (int shift = kFirstShift; !cut.is_settled();) {
      cut = selector.narrow(row, cut, shift = max(shift - kDigitBits, 0));
    }
    const bool takes_all = cut.wanted == cut.present;
    const u32 count =
        selector.compact(row, takes_all ? cut.just_below() : cut.prefix, takes_all ? 0 : cut.wanted,
                         [&](u32 place, u32, int index) { chosen[place] = index; });
    // Only absent pages leave a gap.
    for (u32 place = count + threadIdx.x; place < winners; place += kSelectThreads)
      chosen[place] = -1;
    if (!params.as_slots) return;
    __syncthreads();
    for (u32 place = threadIdx.x; place < params.rule.width(); place += kSelectThreads) {
      if (list[place] >= 0) list[place] = params.pages.slot(own.batch, list[place]);
    }
  };
  if (length <= kSweep || cut.is_settled() || k - cut.wanted + cut.present > kShortlist) {
    return finish(whole);
  }
  Shortlist& shortlist = selector.shortlist;
  const u32 count =
      selector.compact(whole, cut.just_below(), 0, [&](u32 place, u32 rank, int index) {
        shortlist.ranks[place] = rank, shortlist.indices[place] = index;
      });
  if (threadIdx.x == 0) shortlist.end = count;
  __syncthreads();
  finish(shortlist);
}

}  // namespace foveate
