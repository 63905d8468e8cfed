// Exact top-k, one warp to each short row. It holds the row in registers, and finds the k-th rank
// bit by bit.
#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/indexer.h"

namespace foveate {

extern "C" __global__ void __launch_bounds__(kShortSelectThreads)
    foveate_select_short(const __grid_constant__ SelectParams params) {
  await_earlier_kernels();
  const ScoreRows& scores = params.scores;
  if (warp_in_grid() >= i64{scores.tiles} * scores.tile_lists()) return;
  const u32 row = warp_in_grid(), tile = row / scores.tile_lists(),
            within = row % scores.tile_lists();
  const ListPlace first_list = scores.first_of(tile);
  if (within >= scores.lists_from(first_list)) return;
  const ListPlace own = scores.after(first_list, within);
  const Contest contest = params.candidates.contest(own.batch, own.query, params.rule);
  const KeySpan span = contest.contested;
  const float* first = scores.row(tile, within) + span.begin;
  const u32 length = span.size(), k = contest.places;

  u32 ranks[kShortRow / kWarpSize];  // 0 where there is no candidate.
  const auto for_each = [&](auto visit) {
    constexpr int kAtOnce = 8;
    FOVEATE_UNROLL for (int group = 0; group < kShortRow / kWarpSize; group += kAtOnce) {
      if (group * kWarpSize >= length) break;
      FOVEATE_UNROLL for (int i = group; i < group + kAtOnce; ++i) {
        visit(ranks[i], i * kWarpSize + lane_index());
      }
    }
  };
  for_each([&](u32& rank, u32 at) { rank = at < length ? rank_of(first[at]) : 0; });
  const auto count_above = [&](u32 bar) {
    u32 count = 0;
    for_each([&](u32 rank, u32) { count += rank > bar; });
    return __reduce_add_sync(kAllLanes, count);
  };

  u32 cut = 0, reaching = length;  // At least k ranks reach the cut, if there are that many.
  for (u32 bit = 1U << 31; bit != 0 && reaching > k; bit >>= 1) {
    if (const u32 count = count_above((cut | bit) - 1); count >= k) cut |= bit, reaching = count;
  }

  int* list = params.chosen + scores.number_of(own) * params.rule.width();
  int* chosen = list + contest.first.size();
  const u32 ties = cut == 0 ? 0 : k - count_above(cut), earlier = lowest_bits(lane_index());
  u32 written = 0, ties_met = 0;
  for_each([&](u32 rank, u32 at) {
    const u32 equal = __ballot_sync(kAllLanes, rank == cut);
    const bool takes = rank > cut || (rank == cut && ties_met + __popc(equal & earlier) < ties);
    const u32 taken = __ballot_sync(kAllLanes, takes);
    if (takes) chosen[written + __popc(taken & earlier)] = span.begin + at;
    written += __popc(taken), ties_met += __popc(equal);
  });
  contest.complete(list, params.rule.width(), written, lane_index(), kWarpSize);
}

}  // namespace foveate
