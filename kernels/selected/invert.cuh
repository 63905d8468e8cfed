// Turns the sets inside out: for each tile of keys, the queries of a chunk that meet it. It is a
// counting sort in which each warp has counters of its own, so the order repeats.
#pragma once

#include "kernels/selected/chosen_tiles.cuh"

namespace foveate {

class Inversion {
 public:
  // One block to each chunk.
  FOVEATE_INLINE explicit Inversion(const InversionParams& params)
      : params_(params),
        stream_(blockIdx.x / params.chunks.in_group),
        choosers_(params.choosers_of(blockIdx.x / params.chunks.in_round)),
        counters_(params.counters + i64{blockIdx.x} * kInversionWarps * params.tiles) {}

  FOVEATE_INLINE void run() const {
    u32* const own = counters_ + i64{warp_index()} * params_.tiles;
    for (int tile = lane_index(); tile < params_.tiles; tile += kWarpSize) own[tile] = 0;
    __syncwarp();
    for_own_queries([&](int, ChosenTiles tiles) {
      for (; tiles.tile != tiles.kNone; advance(tiles)) atomicAdd(own + tiles.tile, 1);
    });
    make_room();
    for_own_queries([&](int query, ChosenTiles tiles) { enter(own, query, tiles); });
  }

 private:
  FOVEATE_INLINE int batch() const { return stream_ / params_.lists.groups; }
  FOVEATE_INLINE int group() const { return stream_ % params_.lists.groups; }
  FOVEATE_INLINE int chunk() const { return blockIdx.x % params_.chunks.in_group; }
  FOVEATE_INLINE void advance(ChosenTiles& tiles) const {
    tiles.advance(params_.lists, params_.tile_keys);
  }

  FOVEATE_INLINE void for_own_queries(auto visit) const {
    const int each = params_.chunks.queries / kInversionWarps;
    const int first = chunk() * params_.chunks.queries + warp_index() * each;
    for (int query = first + lane_index(); query < first + each; query += kWarpSize) {
      visit(query, ChosenTiles(params_.lists, batch(), group(), query, params_.tile_keys));
    }
  }

  // Writes the tasks, and turns each count into the place of that warp's first entry.
  FOVEATE_INLINE void make_room() const {
    __shared__ u32 entries, tasks, first_task;
    if (threadIdx.x == 0)
      entries = blockIdx.x % params_.chunks.in_round * params_.entries_per_chunk;
    for (int first_tile = 0; first_tile < params_.tiles; first_tile += kInversionThreads) {
      if (threadIdx.x == 0) tasks = 0;
      __syncthreads();
      const int tile = first_tile + threadIdx.x;
      u32 counts[kInversionWarps], total = 0;
      FOVEATE_UNROLL for (int warp = 0; warp < kInversionWarps; ++warp) {
        counts[warp] =
            tile < params_.tiles ? __ldcg(counters_ + i64{warp} * params_.tiles + tile) : 0;
        total += counts[warp];
      }
      const u32 most = params_.most_per_task;
      const u32 start = atomicAdd(&entries, round_up<u32>(total, params_.grain));
      u32 task = atomicAdd(&tasks, ceil_div(total, most));
      __syncthreads();
      if (threadIdx.x == 0) first_task = atomicAdd(&choosers_.counts->tasks, tasks);
      __syncthreads();
      for (u32 done = 0; done < total; done += most) {
        choosers_.tasks[first_task + task++] = {batch(), group(),      tile,
                                                chunk(), start + done, lesser(most, total - done)};
      }
      u32 place = start;
      FOVEATE_UNROLL for (int warp = 0; warp < kInversionWarps; ++warp) {
        if (counts[warp] > 0) counters_[i64{warp} * params_.tiles + tile] = place;
        place += counts[warp];
      }
    }
    __syncthreads();
  }

  // A whole warp calls this.
  FOVEATE_INLINE void enter(u32* counters, int query, ChosenTiles& tiles) const {
    const i64 number = i64{stream_} * params_.chunks.in_group * params_.chunks.queries + query;
    for (int slot = 0; slot < params_.tiles_per_query; ++slot) {
      const bool any = tiles.tile != tiles.kNone;
      const u32 alike = __match_any_sync(kAllLanes, tiles.tile);
      const int rank = __popc(alike & lowest_bits(lane_index()));
      u32 place = any && rank == 0 ? atomicAdd(counters + tiles.tile, __popc(alike)) : 0;
      place = __shfl_sync(kAllLanes, place, __ffs(alike) - 1) + rank;
      if (any) choosers_.entries[place] = {query, tiles.strips}, advance(tiles);
      if (params_.places == nullptr) continue;
      params_.places[number * params_.tiles_per_query + slot] = any ? place : kNoPlace;
    }
  }

  const InversionParams& params_;
  u32 stream_;
  Choosers choosers_;
  u32* counters_;
};

}  // namespace foveate
