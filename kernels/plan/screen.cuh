// Finds the pages that a mask hides from all of a request's queries. They may hold NaN or not
// exist, so the attention kernel gets a table without them, and takes them for zeros. The generated
// source defines Mask in namespace `instance`, and then includes this file.
#pragma once

#include "kernels/hw/warp.cuh"

namespace foveate::instance {

struct Span {
  int first, count;

  FOVEATE_INLINE int last() const { return first + count - 1; }
};

// One tile of queries of one head, in a segment.
struct TileOfQueries {
  const Plan& plan;
  const Mask& mask;
  int segment, head, index;
  Span queries;

  // Of the tiles that hold these keys: whether any is kept, and whether any is full.
  FOVEATE_INLINE TileWord classes(Span keys) const {
    TileWord found{};
    for (int tile = keys.first / plan.tiling.tile_keys; tile <= keys.last() / plan.tiling.tile_keys;
         ++tile) {
      const TileWord word = plan.word(segment, head, 1, index, tile / kTilesPerWord);
      const int bit = tile % kTilesPerWord;
      found.kept |= word.kept >> bit & 1, found.full |= (word.kept & word.full) >> bit & 1;
    }
    return found;
  }

  FOVEATE_INLINE bool keeps(int query, int key) const {
    return mask.element(mask.row(segment, head, query), mask.column(segment, head, Key<1>{key, 0}),
                        0);
  }

  FOVEATE_INLINE bool keeps_a_corner(Span keys) const {
    bool kept = false;
#pragma unroll 1
    for (int corner = 0; corner < 4 && !kept; ++corner) {
      kept = keeps(corner % 2 == 0 ? queries.last() : queries.first,
                   corner / 2 == 0 ? keys.first : keys.last());
    }
    return kept;
  }

  // The whole warp calls this, with the same keys.
  FOVEATE_INLINE bool keeps_any(Span keys) const {
    const i64 pairs = i64{queries.count} * keys.count;
#pragma unroll 1
    for (i64 first = 0; first < pairs; first += kWarpSize) {
      const i64 pair = lesser(first + lane_index(), pairs - 1);
      if (__any_sync(kAllLanes,
                     keeps(queries.first + pair / keys.count, keys.first + pair % keys.count))) {
        return true;
      }
    }
    return false;
  }
};

// Those of the request whose segments start at `first`, for as long as `visit` returns true.
template <class Visit>
FOVEATE_INLINE void for_each_tile(const ScreenParams& params, const Mask& mask, int first,
                                  Visit visit) {
  const Tiling& tiling = params.plan.tiling;
  for (int at = first; at < params.segment_count && (at == first || params.continues(at)); ++at) {
    for (int head = 0; head < tiling.heads; ++head) {
      for (int row = 0, queries = params.segments[at].queries; row < queries;
           row += tiling.tile_queries) {
        const Span span{row, min(tiling.tile_queries, queries - row)};
        if (!visit(TileOfQueries{params.plan, mask, at, head, row / tiling.tile_queries, span})) {
          return;
        }
      }
    }
  }
}

// One thread to each entry of the table, for each segment. A request's first segment does its work.
extern "C" __global__ void __launch_bounds__(kScreenThreads)
    foveate_screen(const __grid_constant__ ScreenParams params, const __grid_constant__ Mask mask) {
  await_earlier_kernels();
  const u32 blocks_per_segment = gridDim.x / params.segment_count;
  const int first = blockIdx.x / blocks_per_segment;
  const Segment segment = params.segments[first];
  if (segment.queries == 0 || params.continues(first)) return;
  const u32 entry = blockIdx.x % blocks_per_segment * kScreenThreads + threadIdx.x;
  const u32 entries = ceil_div<u32>(segment.keys, params.pages.size);
  const auto keys_of = [&](u32 index) {
    const int start = index * params.pages.size;
    return Span{start, lesser<int>(params.pages.size, segment.keys - start)};
  };

  // The plan and the corners show most pages that are seen. The warp searches the rest together.
  bool unseen = entry < entries;
  for_each_tile(params, mask, first, [&](const TileOfQueries& tile) {
    if (unseen) {
      const TileWord classes = tile.classes(keys_of(entry));
      unseen = classes.full == 0 && (classes.kept == 0 || !tile.keeps_a_corner(keys_of(entry)));
    }
    return __any_sync(kAllLanes, unseen);
  });
  for_each_tile(params, mask, first, [&](const TileOfQueries& tile) {
    const bool partial = unseen && tile.classes(keys_of(entry)).kept != 0;
    for (u32 lanes = __ballot_sync(kAllLanes, partial); lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      if (tile.keeps_any(keys_of(entry - lane_index() + lane)) && lane == lane_index()) {
        unseen = false;
      }
    }
    return __any_sync(kAllLanes, unseen);
  });
  if (entry >= entries) return;
  params.seen[segment.request * params.width + entry] =
      unseen ? -1 : params.pages.checked(segment.request, entry, params.alarm);
}

}  // namespace foveate::instance
