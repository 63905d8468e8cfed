// The indexer's scores on `mma.sync` and `cp.async`. The generated source defines Element and
// kShape in namespace `instance`, and then includes this file.
#pragma once

#include "kernels/indexer/by_columns.cuh"
#include "kernels/indexer/by_rows.cuh"
#include "kernels/portable/tiles.cuh"

namespace foveate::instance {

// Half holds every e4m3 exactly.
using Operand = Choose<kSame<Element, Float8E4M3>, Half, Element>;
constexpr int kRows = kShape.warps.rows();

// A matmul's operands. Either may hold the queries, while the keys stream through the other.
struct Storage {
  ResidentTile<Operand, kShape.kGroupHeads, kShape.columns> columns;
  PaddedTile<Operand, kRows, kShape.columns> rows;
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

FOVEATE_INLINE KeyPlace place_of(const IndexerParams& params, const IndexTask& task, u32 key) {
  return key < task.end_key ? params.pages.place(task.first.batch, key) : KeyPlace{-1, 0};
}

FOVEATE_INLINE float scale_at(const IndexerParams& params, const IndexTask& task, u32 key) {
  const KeyPlace at = place_of(params, task, key);
  if (at.page < 0) return bit_cast<float>(kAbsent);
  const KeyScales scales(params, task);
  return scales.exist() ? *scales.at(at) : 1;
}

FOVEATE_INLINE void load_keys(auto& tile, const IndexerParams& params, const IndexTask& task,
                              u32 first) {
  load_tile(tile, params.query_rows.columns, [&](int row) -> SourceRow {
    const KeyPlace at = place_of(params, task, first + row);
    return {params.key_rows.row<Element>(task.key_group, at.page, at.row), at.page >= 0};
  });
}

FOVEATE_INLINE Products multiply(Storage& storage) {
  await_tiles();
  Products products;
  times_transposed<kShape.columns>(&products, storage.rows, warp_index() * kWarpRows,
                                   storage.columns);
  __syncthreads();
  return products;
}

FOVEATE_INLINE void score_by_columns(const IndexerParams& params, const IndexTask& task,
                                     Storage& storage) {
  load_tile(storage.columns, params.query_rows.columns, [&](int row) -> SourceRow {
    const auto [batch, group, first_query] = task.first;
    const int query = row / kShape.heads, head = row % kShape.heads;
    return {params.query_rows.row<Element>(batch, first_query + query, group * params.heads + head),
            query < task.lists && head < params.heads};
  });
  const ColumnSums sums(params, task, 0);
  for (u32 first = task.first_key; first < task.end_key; first += kRows) {
    load_keys(storage.rows, params, task, first);
    const float scale = scale_at(params, task, first + ColumnSums::own_key());
    Products products = multiply(storage);
    sums.write(products, first, scale);
  }
}

FOVEATE_INLINE void score_by_rows(const IndexerParams& params, const IndexTask& task,
                                  Storage& storage) {
  static_assert(kRows == RowSums::kStripRows);
  for (int strip = 0; strip * kRows < task.lists * kShape.heads; ++strip) {
    load_tile(storage.rows, params.query_rows.columns, [&](int row) -> SourceRow {
      const Element* source = RowSums::source_of<Element>(params, task, strip * kRows + row);
      return {source == nullptr ? params.query_rows.data : source, source != nullptr};
    });
    const RowSums sums(params, task, strip);
    for (u32 first = task.first_key; first < task.end_key; first += kStageKeys) {
      load_keys(storage.columns, params, task, first);
      Products products = multiply(storage);
      sums.write(products, first,
                 [&](int column) { return scale_at(params, task, first + column); });
    }
  }
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.blocks_per_sm())
    foveate_index(const __grid_constant__ IndexerParams params) {
  extern __shared__ Storage shared[];
  await_earlier_kernels();
  for_each_task(params, [&](const IndexTask& task) {
    if constexpr (kShape.by_rows) {
      score_by_rows(params, task, shared[0]);
    } else {
      score_by_columns(params, task, shared[0]);
    }
  });
}

}  // namespace foveate::instance
