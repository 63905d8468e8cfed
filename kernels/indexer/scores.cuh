// The indexer's scores on Hopper. The generated source defines Element and kShape in namespace
// `instance`, and then includes this file.
//
// One warp streams the keys past the warpgroups, each of which holds its own queries.
#pragma once

#include "kernels/indexer/by_columns.cuh"
#include "kernels/indexer/by_rows.cuh"
#include "kernels/tile/matmul.cuh"
#include "kernels/tile/ring.cuh"

namespace foveate::instance {

using KeyTile = SharedTile<Element, kStageKeys, kShape.columns>;

struct Storage {
  SharedTile<Element, kShape.kGroupHeads, kShape.columns> queries[kShape.warpgroups];
  KeyTile keys[kShape.stages()];
  float scales[kShape.stages()][kStageKeys];
  Ring<kShape.stages()> ring;
  Barrier queries_loaded[kShape.warpgroups];
};
static_assert(sizeof(Storage) <= kShape.shared_bytes());

FOVEATE_INLINE void run_loader(const IndexerParams& params, Storage& storage) {
  constexpr int kEach = kStageKeys / kWarpSize;
  Cursor<kShape.stages()> at;
  for_each_task(params, [&](const IndexTask& task) {
    const KeyScales scales(params, task);
    for (u32 first = task.first_key; first < task.end_key; first += kStageKeys, at.advance()) {
      KeyPlace places[kEach];
      FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) {
        const u32 key = first + i * kWarpSize + lane_index();
        places[i] =
            key < task.end_key ? params.pages.place(task.first.batch, key) : KeyPlace{-1, 0};
      }
      Barrier& loaded = storage.ring.claim(at);
      FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) {
        const auto [page, row] = places[i];
        const int within = i * kWarpSize + lane_index();
        if ((within & (params.piece_keys - 1)) == 0) {  // A page that does not exist gives zeros.
          FOVEATE_UNROLL for (int slab = 0; slab < KeyTile::kSlabs; ++slab) {
            tma_load(storage.keys[at.stage].slabs[slab][within], &params.key, slab * kSlabColumns,
                     {row, page, task.key_group}, loaded);
          }
        }
        float& scale = storage.scales[at.stage][within];
        if (page >= 0 && scales.exist()) {
          start_copy(scale, scales.at(places[i]));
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

FOVEATE_INLINE void score_by_columns(const IndexerParams& params, Storage& storage, int warp) {
  const int group = warp / 4;
  Cursor<kShape.stages()> at;
  Cursor<1> queries_at;
  for_each_task(params, [&](const IndexTask& task) {
    const int first_query = task.first.query + group * ColumnSums::kQueries;
    named_barrier_wait<128>(1 + group);
    if (warp % 4 == 0 && elected()) {
      storage.queries[group].load(params.query,
                                  {task.first.group * params.heads, first_query, task.first.batch},
                                  storage.queries_loaded[group]);
    }
    const ColumnSums sums(params, task, group);
    storage.queries_loaded[group].wait(queries_at.lap), queries_at.advance();

    for (u32 first = task.first_key; first < task.end_key; first += kStageKeys, at.advance()) {
      storage.ring.await(at);
      FOVEATE_UNROLL for (int within = 0; within < kStageKeys; within += kWarpgroupRows) {
        const float scale = storage.scales[at.stage][within + ColumnSums::own_key()];
        Products products;
        start_times_transposed(products, storage.keys[at.stage].by_columns(within),
                               storage.queries[group]);
        await_matmul<0>(products);
        if (within + kWarpgroupRows == kStageKeys) __syncwarp(), storage.ring.release_for_warp(at);
        sums.write(products, first + within, scale);
      }
    }
  });
}

// No box of TMA's has the rows in this order. Each warp copies those that it multiplies.
FOVEATE_INLINE void load_strips(const IndexerParams& params, const IndexTask& task, auto& tile,
                                int warp) {
  constexpr int kChunks = kShape.columns / 8;
  const int row =
      lane_index() / kWarpRows * kWarpgroupRows + warp % 4 * kWarpRows + lane_index() % kWarpRows;
  const Element* source =
      RowSums::source_of<Element>(params, task, warp / 4 * kShape.kGroupHeads + row);
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const bool real = source != nullptr && chunk * 8 < params.query_rows.columns;
    start_copy(tile.chunk_address(row, chunk), real ? source + chunk * 8 : params.query_rows.data,
               !real);
  }
}

FOVEATE_INLINE void score_by_rows(const IndexerParams& params, Storage& storage, int warp) {
  const int group = warp / 4;
  Cursor<kShape.stages()> at;
  for_each_task(params, [&](const IndexTask& task) {
    named_barrier_wait<128>(1 + group);
    load_strips(params, task, storage.queries[group], warp);
    const RowSums strips[] = {{params, task, 2 * group}, {params, task, 2 * group + 1}};
    await_copies();
    fence_async_proxy();
    named_barrier_wait<128>(1 + group);

    for (u32 first = task.first_key; first < task.end_key; first += kStageKeys, at.advance()) {
      storage.ring.await(at);
      const auto release = [&] { __syncwarp(), storage.ring.release_for_warp(at); };
      FOVEATE_UNROLL for (int strip = 0; strip < 2; ++strip) {
        Products products;
        start_times_transposed(products, storage.queries[group].by_columns(strip * kWarpgroupRows),
                               storage.keys[at.stage]);
        await_matmul<0>(products);
        if (strip == 1 && !kShape.scaled) release();
        strips[strip].write(products, first,
                            [&](int column) { return storage.scales[at.stage][column]; });
      }
      if (kShape.scaled) release();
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
    if constexpr (kShape.by_rows) {
      score_by_rows(params, storage, warp);
    } else {
      score_by_columns(params, storage, warp);
    }
  } else {
    run_loader(params, storage);
  }
}

}  // namespace foveate::instance
