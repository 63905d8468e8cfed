// Writes the backward pass's task lists, with the heavy tiles split and first.
#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/walk.h"

namespace foveate {

// One block to each slice. Where a tile's pieces land varies, but not what they are.
extern "C" __global__ void foveate_balance(const __grid_constant__ BalanceParams params) {
  __shared__ unsigned long long sum;
  __shared__ int used;
  const Schedule& schedule = params.walk.schedule;
  const Plan& plan = params.walk.plan;
  const int tiles = schedule.query_tiles;
  const i64 first_row = i64{blockIdx.x} * tiles;
  Piece* list = params.walk.pieces + i64{blockIdx.x} * schedule.ranks();
  // A tile's other members may have other masks. That costs balance at worst.
  const auto steps_of = [&](int tile) {
    const u64 kept = plan.words ? plan.kept_tiles[first_row + tile] : plan.tiling.key_tiles;
    return ceil_div<u64>(kept, params.runs_per_step) * schedule.member_batches *
           schedule.member_heads;
  };
  const auto sum_over_tiles = [&](auto value_of) -> u64 {
    __syncthreads();  // All have read the last sum.
    if (threadIdx.x == 0) sum = 0;
    __syncthreads();
    u64 mine = 0;
    for (int tile = threadIdx.x; tile < tiles; tile += blockDim.x) mine += value_of(tile);
    mine = sum_lanes<kWarpSize>(mine);
    if (lane_index() == 0) atomicAdd(&sum, mine);
    __syncthreads();
    return sum;
  };
  if (threadIdx.x == 0) used = 0;
  await_earlier_kernels();

  // A piece is about one worker's fair share, or longer if there is no room for that many.
  u64 length = greater<u64>(kLeastStepsInPiece, sum_over_tiles(steps_of) / params.workers);
  const auto splits_of = [&](int tile) -> u16 {
    return lesser<u64>((steps_of(tile) + length / 2) / length, kMostPieces);
  };
  const auto parts_of = [&](int tile) { return splits_of(tile) < 2 ? 0 : splits_of(tile); };
  while (sum_over_tiles(parts_of) > schedule.parts) length += length / kLeastStepsInPiece;
  for (int tile = threadIdx.x; tile < tiles; tile += blockDim.x) {
    const u16 splits = splits_of(tile);
    if (splits < 2) continue;
    Piece* own = list + atomicAdd(&used, splits);
    for (u16 split = 0; split < splits; ++split) own[split] = {tile, split, splits};
  }
  __syncthreads();
  for (int rank = threadIdx.x; used + rank < schedule.ranks(); rank += blockDim.x) {
    const int tile = rank < tiles ? plan.ranked(first_row, rank) : 0;
    list[used + rank] = {tile, 0, rank < tiles && splits_of(tile) < 2};
  }
}

}  // namespace foveate
