// The backward kernel's shared memory, and how it is filled.
#pragma once

#include "kernels/backward/places.cuh"
#include "kernels/portable/tiles.cuh"

namespace foveate::instance {

constexpr int kThreads = kShape.threads(), kWarps = kThreads / kWarpSize;
constexpr int kRows = kShape.tile_rows(), kStrips = kShape.warps.strips;
constexpr int kColumns = kShape.tile_columns, kPartColumns = kShape.part_columns();
constexpr int kParts = kColumns / kPartColumns;
constexpr bool kMakesAll = kShape.pass == Pass::kAll;

using TileColumns = Columns<kColumns, kShape.run_columns>;

struct ColumnTiles {
  PaddedTile<Element, kColumns, kShape.head_size> products;
  PaddedTile<Element, kColumns, kShape.value_size> values;
  ColumnTerms<kPartColumns> terms[kParts];
};

struct Storage {
  using PairTile = PaddedTile<Element, kRows, kColumns>;
  template <int kWidth>
  using RowTile = ResidentTile<Element, kRows, kWidth, kShape.warps.reads_in_place()>;

  RowTile<kShape.head_size> row_products;
  Choose<kShape.needs_d_scores(), RowTile<kShape.value_size>, UnusedTile> row_values;
  Choose<kMakesAll || kShape.paired, PairTile, UnusedTile> d_scores;
  [[no_unique_address]] Choose<kShape.paired, PairTile, Nothing> weights;
  ColumnTiles columns[kShape.stages];
};
static_assert(sizeof(Storage) == kShape.shared_bytes());

template <bool kOfKeys>
FOVEATE_INLINE void load_tile(const BackwardParams& params, auto& tile, const StridedRows& from,
                              const Task& task, const auto& runs, u32 end) {
  const Coordinates at = coordinates_of<kOfKeys>(params, task, 0);
  tile.template load<kThreads>(HeadRows<Element>{from, at.batch, at.head, end}, runs);
}

FOVEATE_INLINE void load_rows(const BackwardParams& params, auto& storage, const Task& task) {
  const auto runs = runs_of_rows<kShape.order()>(task.first_query);
  const u32 end = params.walk.real_queries<kShape.has_ends>();
  load_tile<kShape.by_key()>(params, storage.row_products, params.row_inputs[0], task, runs, end);
  if constexpr (kShape.needs_d_scores()) {
    load_tile<kShape.by_key()>(params, storage.row_values, params.row_inputs[1], task, runs, end);
  }
}

FOVEATE_INLINE void load_columns(const BackwardParams& params, ColumnTiles& tiles, const Task& task,
                                 const TileColumns& columns) {
  const u32 end = params.walk.real_keys<kShape.has_ends>();
  load_tile<!kShape.by_key()>(params, tiles.products, params.column_inputs[0], task, columns, end);
  load_tile<!kShape.by_key()>(params, tiles.values, params.column_inputs[1], task, columns, end);
  static_assert(2 * kColumns <= kThreads);
  if constexpr (kShape.by_key()) {
    // Threads to spare repeat a copy, which costs less than a branch.
    const u32 column = threadIdx.x % kColumns;
    const bool of_delta = threadIdx.x / kColumns % 2 != 0;
    auto& terms = tiles.terms[column / kPartColumns];
    start_copy((of_delta ? terms.delta : terms.lse)[column % kPartColumns],
               (of_delta ? params.terms.delta : params.terms.lse) +
                   terms_at(params, task, columns.key_in(column)));
  }
}

}  // namespace foveate::instance
