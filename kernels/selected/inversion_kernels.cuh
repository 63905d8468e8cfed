// The small kernels around a launch over the choosers. The generated source defines Element in
// namespace `instance`, and then includes this file.
#pragma once

#include "kernels/selected/invert.cuh"
#include "kernels/tile/results.cuh"

namespace foveate::instance {

extern "C" __global__ void __launch_bounds__(kInversionThreads)
    foveate_invert(const __grid_constant__ InversionParams params) {
  await_earlier_kernels();
  if (params.lists.is_needed()) Inversion(params).run();
}

// One block. Each warp counts the steps of one tile of queries, by either way.
extern "C" __global__ void __launch_bounds__(kJudgeThreads)
    foveate_judge(const __grid_constant__ JudgeParams params) {
  __shared__ u32 union_rows, own_rows;
  if (threadIdx.x == 0) union_rows = own_rows = 0;
  __syncthreads();
  await_earlier_kernels();
  const Lists& lists = params.lists;
  const u64 streams = u64{1} * lists.sets.batches * lists.groups;
  constexpr int kSamples = kJudgeThreads / kWarpSize,
                kStride = 13;  // It meets every stream's parts.
  const u32 stream = streams * (warp_index() * kStride % kSamples) / kSamples;
  const int first = i64{lists.sets.queries} * (2 * warp_index() + 1) / (2 * kSamples);
  ChosenTiles own(lists, stream / lists.groups, stream % lists.groups,
                  lane_index() < params.tile_queries ? first + lane_index() : lists.sets.queries,
                  params.tile_keys);
  u32 steps = 0, chosen = 0;
  for (int lowest; (lowest = __reduce_min_sync(kAllLanes, own.tile)) != own.kNone; ++steps) {
    if (own.tile == lowest) ++chosen, own.advance(lists, params.tile_keys);
  }
  atomicAdd(&own_rows, chosen);
  if (lane_index() < params.tile_queries) atomicAdd(&union_rows, steps);
  __syncthreads();
  if (threadIdx.x != 0) return;
  const bool inverts = union_rows > params.cost_of_inverting * own_rows;
  *params.verdict = {.unites = !inverts, .inverts = inverts};
}

// Some columns of a row's parts, in the order of their keys.
FOVEATE_INLINE void join_columns(const JoinParams& params, u32 thread) {
  constexpr int kColumns = JoinParams::kColumns, kAtOnce = 8;
  const Results& results = params.results;
  const u32 pieces = results.out.columns / kColumns;
  const u32 column = thread % pieces * kColumns, row = thread / pieces;
  const u32 member = row % params.bundles.heads,
            number = params.first_query + row / params.bundles.heads;
  const u32 stream = number / params.padded_queries, query = number % params.padded_queries;
  if (query >= params.queries) return;

  const u32* places = params.places + i64{number} * params.tiles_per_query;
  float maximum = kLowestFloat, sum = 0, out[kColumns] = {};
  for (int first = 0; first < params.tiles_per_query; first += kAtOnce) {
    float lse[kAtOnce], top = maximum;
    uint4 parts[kAtOnce] = {};
    FOVEATE_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      const u32 place = first + i < params.tiles_per_query ? places[first + i] : kNoPlace;
      lse[i] = -infinity();
      if (place == kNoPlace) continue;
      const u32 part = place * params.bundles.rows + member;
      lse[i] = params.part_lse[part];
      parts[i] = load_once(params.parts.row<Element>(0, 0, part) + column);
    }
    FOVEATE_UNROLL for (const float own : lse) top = fmaxf(top, own);
    const float rescale = approximate(op::Exp{}, maximum - top);
    maximum = top, sum *= rescale;
    FOVEATE_UNROLL for (float& value : out) value *= rescale;
    FOVEATE_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      const float weight = approximate(op::Exp{}, lse[i] - top);
      const u32 pairs[] = {parts[i].x, parts[i].y, parts[i].z, parts[i].w};
      sum += weight;
      FOVEATE_UNROLL for (int j = 0; j < kColumns; ++j) {
        out[j] += weight * half_of_pair<Element>(pairs[j / 2], j % 2);
      }
    }
  }

  const int head = stream % params.groups * params.bundles.heads + member;
  const i64 real_row = (i64{stream} * params.bundles.heads + member) * params.queries + query;
  const float factor = finish_row(results, {real_row, head}, maximum, sum, column == 0);
  const auto pair = [&](int j) { return pack_pair<Element>(out[j] * factor, out[j + 1] * factor); };
  *reinterpret_cast<uint4*>(results.out.row<Element>(stream / params.groups, head, query) +
                            column) = {pair(0), pair(2), pair(4), pair(6)};
}

// Its grid is small, so that it costs little where it is not needed.
extern "C" __global__ void __launch_bounds__(kJoinThreads)
    foveate_join(const __grid_constant__ JoinParams params) {
  await_earlier_kernels();
  if (*params.needed == 0) return;
  const u32 threads = (params.end_query - params.first_query) * params.bundles.heads *
                      (params.results.out.columns / JoinParams::kColumns);
  for (u32 thread = blockIdx.x * kJoinThreads + threadIdx.x; thread < threads;
       thread += gridDim.x * kJoinThreads) {
    join_columns(params, thread);
  }
}

}  // namespace foveate::instance
