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

// A whole warp calls this.
template <class Visit>
FOVEATE_INLINE void for_each_piece(const DecodeParams& params, int share, Visit visit) {
  const int count = params.launch.requests.count;
  int total = 0;
#pragma unroll 4
  for (int request = lane_index(); request < count; request += kWarpSize) {
    total += params.plans[request].steps();
  }
  const int length = ceil_div(__reduce_add_sync(kAllLanes, total), params.shares);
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
    const int steps = first + lane_index() < count ? params.plans[first + lane_index()].steps() : 0;
    const int end = before + running_sum(steps);
    u32 lanes = __ballot_sync(kAllLanes, steps > 0 && end > low && end - steps < high);
    for (; lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1, start = __shfl_sync(kAllLanes, end - steps, lane);
      const RequestPlan plan = params.plans[first + lane];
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
