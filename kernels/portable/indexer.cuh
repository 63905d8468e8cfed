// The indexer's scores on `mma.sync` and `cp.async`. The generated source defines Element and
// kShape in namespace `instance`, and then includes this file.
#pragma once

#include "kernels/indexer/tasks.cuh"
#include "kernels/portable/tiles.cuh"

namespace foveate::instance {

// Half holds every e4m3 exactly.
using Operand = Choose<kSame<Element, Float8E4M3>, Half, Element>;
constexpr int kStepKeys = kShape.warps.rows();

struct Storage {
  ResidentTile<Operand, kShape.kGroupHeads, kShape.columns> queries;
  PaddedTile<Operand, kStepKeys, kShape.columns> keys;
};
static_assert(sizeof(Storage) == kShape.shared_bytes());

FOVEATE_INLINE void load_tile(auto& tile, int columns, auto row_at) {
  if constexpr (kSame<Element, Operand>) {
    tile.template load<kShape.threads()>(columns, row_at);
  } else {
    tile.template load_converted<kShape.threads()>(
        row_at, [](const u8* row, int column) { return expand_eight<Half>(row + column, 1); });
  }
}

FOVEATE_INLINE float scale_at(const IndexerParams& params, KeyPlace at) {
  if (at.page < 0) return bit_cast<float>(kAbsent);
  const auto& [scales, strides] = params.scales;
  return scales == nullptr ? 1 : scales[at.page * strides[0] + at.row * strides[1]];
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.blocks_per_sm())
    foveate_index(const __grid_constant__ IndexerParams params) {
  extern __shared__ Storage shared[];
  Storage& storage = shared[0];
  await_earlier_kernels();
  const int warp = warp_index(), columns = params.query_rows.columns;
  for_each_task(params, [&](const IndexTask& task) {
    load_tile(storage.queries, columns, [&](int row) -> SourceRow {
      const int query = task.first_query + row / kShape.heads, head = row % kShape.heads;
      return {params.query_rows.row<Element>(task.batch, query, head),
              static_cast<u32>(query) < params.scores.queries && head < params.heads};
    });
    const HeadSums sums(params, task, 0);
    const auto place = [&](u32 key) {
      return key < task.end_key ? params.pages.place(task.batch, key) : KeyPlace{-1, 0};
    };
    for (u32 first = task.first_key; first < task.end_key; first += kStepKeys) {
      load_tile(storage.keys, columns, [&](int row) -> SourceRow {
        const KeyPlace at = place(first + row);
        return {params.key_rows.row<Element>(0, at.page, at.row), at.page >= 0};
      });
      const float scale = scale_at(params, place(first + HeadSums::own_key()));
      await_tiles();
      Products products;
      times_transposed<kShape.columns>(&products, storage.keys, warp * kWarpRows, storage.queries);
      __syncthreads();
      sums.write(products, first, scale);
    }
  });
}

}  // namespace foveate::instance
