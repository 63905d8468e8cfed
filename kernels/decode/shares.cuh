// Lays all requests' steps end to end, and finds the pieces of them that lie in one share.
#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/decode.h"

namespace foveate {

// Consecutive steps of one request, or of the group that it leads.
struct DecodePiece {
  int request;
  RequestPlan plan;
  bool of_group;
  int first, steps;
  int number, pieces;  // Its place among all that the steps were cut into.
  int turn;            // It starts this many steps in, and wraps around.

  FOVEATE_INLINE bool is_final() const { return pieces == 1 && plan.shared_tiles == 0; }
  FOVEATE_INLINE int step(int index) const {
    const int turned = turn + min(index, steps - 1);
    return first + turned - (turned < steps ? 0 : steps);
  }
};

// Long requests get the multiprocessors of the shares that stay empty. The short ones had better
// end first, since the others then spread out.
FOVEATE_INLINE int count_shares(const DecodeParams& params, float steps, float long_steps) {
  constexpr float kHaste = 1.4F, kLeast = 0.25F, kMost = 0.75F;
  if (long_steps == 0) return params.shares;
  const float part = __fdividef(kHaste * steps, kHaste * steps + long_steps);
  return ceilf(params.shares * fminf(fmaxf(part, kLeast), kMost));
}

// A whole warp calls this.
template <class Visit>
FOVEATE_INLINE void for_each_piece(const DecodeParams& params, int share, Visit visit) {
  constexpr int kAtOnce = 4;
  const int count = params.launch.requests.count;
  int total = 0;
  float long_steps = 0;
  if (params.plans != nullptr) {
#pragma unroll 1
    for (int first = lane_index(); first < count; first += kAtOnce * kWarpSize) {
      FOVEATE_UNROLL for (int at = 0; at < kAtOnce; ++at) {
        const int request = first + at * kWarpSize;
        const RequestPlan plan = params.plans[min(request, count - 1)];
        total += request < count ? plan.steps() : 0;
        long_steps += request < count ? plan.long_steps : 0;
      }
    }
  } else {
#pragma unroll 1
    for (int request = lane_index(); request < count; request += kWarpSize) {
      total += params.plan_of(request).steps();
    }
  }
  total = __reduce_add_sync(kAllLanes, total);
  const int shares = params.leaves_room
                         ? count_shares(params, total, sum_lanes<kWarpSize>(long_steps))
                         : params.shares;
  const int length = ceil_div<u32>(total, uniform(shares));
  if (share >= uniform(shares)) return;
  const int low = share * length, high = low + length;

  const auto cut = [&](int request, const RequestPlan& plan, bool of_group, int start, int steps) {
    // A fixed piece belongs to the share in which it starts.
    const int span = params.fixed_cuts ? params.fixed_piece(plan) : length;
    const int stop = min(high - start, steps), skipped = max(low - start, 0);
#pragma unroll 1
    for (int at = params.fixed_cuts ? round_up(skipped, span) : skipped; at < stop; at += span) {
      DecodePiece piece{request, plan, of_group, at};
      if (params.fixed_cuts) {
        piece.steps = min(span, steps - at), piece.number = at / span;
        piece.pieces = ceil_div(steps, span);
      } else {
        piece.steps = stop - at, piece.number = share - start / length;
        piece.pieces = (start + steps - 1) / length - start / length + 1;
      }
      // Groups with the same prefix then reach each tile at the same time, and find it in L2.
      if (const int turn = round_up(at, length) - at; of_group && turn < piece.steps) {
        piece.turn = turn;
      }
      visit(piece);
    }
  };

#pragma unroll 1
  for (int first = 0, before = 0; first < count && before < high; first += kWarpSize) {
    const int steps =
        first + lane_index() < count ? params.plan_of(first + lane_index()).steps() : 0;
    const int end = before + running_sum(steps);
    u32 lanes = __ballot_sync(kAllLanes, steps > 0 && end > low && end - steps < high);
    for (; lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1, start = __shfl_sync(kAllLanes, end - steps, lane);
      const RequestPlan plan = params.plan_of(first + lane);
#pragma unroll 1
      for (int own = plan.group_steps() > 0 ? 0 : 1; own < 2; ++own) {
        cut(first + lane, plan, own == 0, start + own * plan.group_steps(),
            own == 0 ? plan.group_steps() : plan.own_tiles);
      }
    }
    before = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
}

}  // namespace foveate
