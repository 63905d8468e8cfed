// The indexer's scores on Hopper. The generated source defines Element and kShape in namespace
// `instance`, and then includes this file.
//
// A task is a tile of queries against a segment of the keys. One warp streams the keys past the
// warpgroups, each of which holds its own queries. Keys are a matmul's rows and heads its columns,
// so that most of the sum over heads stays in one thread.
#pragma once

#include "kernels/params/indexer.h"
#include "kernels/tile/matmul.cuh"
#include "kernels/tile/ring.cuh"

namespace foveate::instance {

constexpr int kStageKeys = kShape.kStageKeys;
using KeyTile = SharedTile<Element, kStageKeys, kShape.columns>;

struct Storage {
  SharedTile<Element, kShape.kGroupHeads, kShape.columns> queries[kShape.warpgroups];
  KeyTile keys[kShape.stages()];
  float scales[kShape.stages()][kStageKeys];
  Ring<kShape.stages()> ring;
  Barrier queries_loaded[kShape.warpgroups];
};
static_assert(sizeof(Storage) <= kShape.shared_bytes());

struct IndexTask {
  u32 tile;
  int batch, first_query;
  u32 first_key, end_key;
};

// Every warp finds the same tasks for itself, and passes over those without a candidate.
template <class Take>
FOVEATE_INLINE void for_each_task(const IndexerParams& params, Take take) {
  const ScoreRows& scores = params.scores;
  for (u32 ticket = blockIdx.x; ticket < scores.tiles * params.segments; ticket += gridDim.x) {
    const u32 tile = ticket % scores.tiles,
              segment_start = ticket / scores.tiles * params.segment_keys;
    const int batch = scores.batch_of(tile), first_query = scores.first_query_of(tile);
    u32 begin = ~0U, end = 0;
    for (int i = lane_index(); i < min(scores.tile_queries, scores.queries - first_query);
         i += kWarpSize) {
      const KeySpan span = params.candidates.of(batch, first_query + i);
      if (span.begin < span.end) {
        begin = lesser<u32>(begin, span.begin), end = greater<u32>(end, span.end);
      }
    }
    begin = max(__reduce_min_sync(kAllLanes, begin) / kStageKeys * kStageKeys, segment_start);
    end = min(__reduce_max_sync(kAllLanes, end), segment_start + params.segment_keys);
    if (begin < end) take(IndexTask{tile, batch, first_query, begin, end});
  }
}

FOVEATE_INLINE void run_loader(const IndexerParams& params, Storage& storage) {
  constexpr int kEach = kStageKeys / kWarpSize;
  Cursor<kShape.stages()> at;
  for_each_task(params, [&](const IndexTask& task) {
    for (u32 first = task.first_key; first < task.end_key; first += kStageKeys, at.advance()) {
      KeyPlace places[kEach];
      FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) {
        const u32 key = first + i * kWarpSize + lane_index();
        places[i] = key < task.end_key ? params.pages.place(task.batch, key) : KeyPlace{-1, 0};
      }
      Barrier& loaded = storage.ring.claim(at);
      FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) {
        const auto [page, row] = places[i];
        const int within = i * kWarpSize + lane_index();
        if ((within & (params.piece_keys - 1)) == 0) {  // A page that does not exist gives zeros.
          FOVEATE_UNROLL for (int slab = 0; slab < KeyTile::kSlabs; ++slab) {
            tma_load(storage.keys[at.stage].slabs[slab][within], &params.key, slab * kSlabColumns,
                     {row, page, 0}, loaded);
          }
        }
        float& scale = storage.scales[at.stage][within];
        if (page >= 0 && params.scales.data != nullptr) {
          start_copy(scale, params.scales.data + page * params.scales.strides[0] +
                                row * params.scales.strides[1]);
        } else {
          scale = page >= 0 ? 1 : bit_cast<float>(kAbsent);
        }
      }
      loaded.arrive_after_copies();
      __syncwarp();
      if (lane_index() == 0) loaded.arrive_expecting(sizeof(KeyTile));
    }
  });
  await_copies();
}

using Products = Accumulator<kShape.kGroupHeads>;

// Each lane of a quad ends up with one of the four scores of its two keys for two queries.
FOVEATE_INLINE float score_of_lane(Products& products, const float (&weights)[Products::kSlots],
                                   int first_query) {
  constexpr int kSlotsPerQuery = kShape.heads / kQuad;
  float sums[2][kThreadRows] = {};
  products.for_each([&](float product, int row, int slot) {
    const int query = slot / kSlotsPerQuery - first_query;
    if (query == 0 || query == 1) {
      sums[query][row] = fmaf(weights[slot], max_or_nan(product, 0), sums[query][row]);
    }
  });
  const auto halve = [](float first, float second, int lanes) {
    const bool upper = (threadIdx.x & lanes) != 0;
    return (upper ? second : first) + __shfl_xor_sync(kAllLanes, upper ? first : second, lanes);
  };
  return halve(halve(sums[0][0], sums[0][1], 1), halve(sums[1][0], sums[1][1], 1), 2);
}

FOVEATE_INLINE void run_consumer(const IndexerParams& params, Storage& storage, int warp) {
  constexpr int kQueries = kShape.group_queries();
  const int group = warp / 4;
  const int own_key = warp % 4 * kWarpRows + row_in_warp(threadIdx.x % 2),
            own_query = threadIdx.x / 2 % 2;
  Cursor<kShape.stages()> at;
  Cursor<1> queries_at;
  for_each_task(params, [&](const IndexTask& task) {
    const int first_query = task.first_query + group * kQueries;
    const int queries = min(kQueries, params.scores.queries - first_query);
    named_barrier_wait<128>(1 + group);
    if (warp % 4 == 0 && elected()) {
      storage.queries[group].load(params.query, {0, first_query, task.batch},
                                  storage.queries_loaded[group]);
    }
    float weights[Products::kSlots];
    FOVEATE_UNROLL for (int slot = 0; slot < Products::kSlots; ++slot) {
      const int query = slot / (kShape.heads / kQuad),
                head = column_in_tile(slot % (kShape.heads / kQuad));
      const i64* strides = params.weights.strides;
      const i64 offset =
          task.batch * strides[0] + (first_query + query) * strides[1] + head * strides[2];
      weights[slot] = query < queries && head < params.heads ? params.weights.data[offset] : 0;
    }
    float* to = params.scores.row(task.tile, group * kQueries + own_query) + own_key;
    storage.queries_loaded[group].wait(queries_at.lap), queries_at.advance();

    for (u32 first = task.first_key; first < task.end_key; first += kStageKeys, at.advance()) {
      storage.ring.await(at);
      FOVEATE_UNROLL for (int within = 0; within < kStageKeys; within += kWarpgroupRows) {
        const float scale = storage.scales[at.stage][within + own_key];
        Products products;
        start_times_transposed(products, storage.keys[at.stage].by_columns(within),
                               storage.queries[group]);
        await_matmul<0>(products);
        if (within + kWarpgroupRows == kStageKeys) __syncwarp(), storage.ring.release_for_warp(at);
        FOVEATE_UNROLL for (int query = 0; query < kQueries; query += 2) {
          const float score = score_of_lane(products, weights, query) * scale;
          if (query + own_query >= queries) continue;
          to[query * params.scores.stride + first + within] =
              bit_cast<u32>(scale) == kAbsent ? scale : score;
        }
      }
    }
  });
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.blocks_per_sm())
    foveate_index(const __grid_constant__ IndexerParams params) {
  extern __shared__ Storage shared[];
  Storage& storage = shared[0];
  if (threadIdx.x == 0) {
    storage.ring.init(4 * kShape.warpgroups, kWarpSize + 1);
    for (Barrier& barrier : storage.queries_loaded) barrier.init(1);
  }
  fence_async_proxy();
  __syncthreads();
  await_earlier_kernels();
  if (const int warp = warp_index(); warp < 4 * kShape.warpgroups) {
    run_consumer(params, storage, warp);
  } else {
    run_loader(params, storage);
  }
}

}  // namespace foveate::instance
