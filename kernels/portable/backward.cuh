// Attention backward on `mma.sync` and `cp.async`. The generated source defines Element, kShape,
// Mask, Score and Dropout in namespace `instance`, and then includes this file.
//
// As on Hopper, a task keeps its rows' two tiles, and the columns' two stream past.
#pragma once

#include "kernels/backward/helpers.cuh"
#include "kernels/backward/rows.cuh"
#include "kernels/portable/tiles.cuh"
#include "kernels/walk/task_walk.cuh"

namespace foveate::instance {

constexpr int kThreads = kShape.threads(), kRows = kShape.tile_rows();
constexpr int kColumns = kShape.tile_columns, kSlices = kShape.warps.slices;
constexpr bool kMakesAll = kShape.pass == Pass::kAll;
constexpr bool kMakesProducts = kShape.d_value_column() > 0;
using Rows = BackwardRows<Element, kShape, Mask, Score, Dropout>;

struct ColumnTiles {
  PaddedTile<Element, kColumns, kShape.head_size> products;
  PaddedTile<Element, kColumns, kShape.value_size> values;
  ColumnTerms<kColumns> terms;
};

struct Storage {
  ResidentTile<Element, kRows, kShape.head_size> row_products;
  Choose<kShape.needs_d_scores(), ResidentTile<Element, kRows, kShape.value_size>, UnusedTile>
      row_values;
  Choose<kMakesAll, PaddedTile<Element, kRows, kColumns>, UnusedTile> d_scores;
  ColumnTiles columns[kShape.stages];
};
static_assert(sizeof(Storage) == kShape.shared_bytes());

template <bool kOfKeys>
FOVEATE_INLINE void load_tile(const BackwardParams& params, auto& tile, const StridedRows& from,
                              const Task& task, const auto& runs, u32 end) {
  const Coordinates at = coordinates_of<kOfKeys>(params, task, 0);
  tile.template load<kThreads>(from.columns, [&](int row) -> SourceRow {
    const u32 index = runs.key_in(row);
    return {from.row<Element>(at.batch, at.head, index), index < end};
  });
}

FOVEATE_INLINE void load_columns(const BackwardParams& params, ColumnTiles& tiles, const Task& task,
                                 const Rows::TileColumns& columns) {
  const u32 end = params.walk.real_keys<kShape.has_ends>();
  load_tile<!kShape.by_key()>(params, tiles.products, params.column_inputs[0], task, columns, end);
  load_tile<!kShape.by_key()>(params, tiles.values, params.column_inputs[1], task, columns, end);
  for (int column = threadIdx.x; kShape.by_key() && column < kColumns; column += kThreads) {
    const i64 index = terms_at(params, task, columns.key_in(column));
    start_copy(tiles.terms.lse[column], params.terms.lse + index);
    start_copy(tiles.terms.delta[column], params.terms.delta + index);
  }
}

// The warps share out the patches of a step's share of the query's gradient.
FOVEATE_INLINE void add_to_query(const BackwardParams& params, const auto& storage,
                                 const Task& task, const Rows::TileColumns& columns, int warp) {
  using Sums = QuerySums<Element, kShape>;
  constexpr int kWarps = kThreads / kWarpSize, kStrips = kColumns / kWarpRows;
  // Two at once share their loads of the keys.
  constexpr int kAtOnce =
      sizeof(Element) == 2 && kStrips > 1 && kStrips * kShape.slabs() >= 2 * kWarps ? 2 : 1;
#pragma unroll 1
  for (int index = warp * kAtOnce; index < kStrips * kShape.slabs(); index += kWarps * kAtOnce) {
    const int first = index % kStrips * kWarpRows, slab = index / kStrips;
    Sums::Patch patches[kAtOnce] = {};
    add_transposed_times<kRows, kAtOnce>(patches, storage.d_scores, first, storage.row_products,
                                         slab * kSlabColumns);
    FOVEATE_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      Sums::add(params, Sums::strip_at(params, task, columns.key_in(first + i * kWarpRows)), slab,
                patches[i]);
    }
  }
}

FOVEATE_INLINE void run_task(const Rows& rows, auto& storage, u32 ticket, int warp) {
  constexpr int kProductColumns = kShape.head_size / kSlices,
                kValueColumns = kShape.value_size / kSlices;
  const BackwardParams& params = rows.params;
  const int slice = kSlices == 1 ? 0 : warp / kShape.warps.down;
  TaskWalk<kShape.walk()> walk(params.walk, ticket);
  if (!walk.exists() || !has_work<kShape>(params, walk.task())) return;
  const auto own = runs_of_rows<kShape.order()>(walk.task().first_query);
  const u32 end = params.walk.real_queries<kShape.has_ends>();
  load_tile<kShape.by_key()>(params, storage.row_products, params.row_inputs[0], walk.task(), own,
                             end);
  if constexpr (kShape.needs_d_scores()) {
    load_tile<kShape.by_key()>(params, storage.row_values, params.row_inputs[1], walk.task(), own,
                               end);
  }
  auto next = walk.next().for_all_lanes();
  int stage = 0;
  const auto load_next = [&] {
    if (next.is(Step::kStop)) return;
    stage = (stage + 1) % kShape.stages;
    load_columns(params, storage.columns[stage], walk.task(), next.columns);
  };
  load_next();

  OwnTerms row_terms[kThreadRows] = {};
  if constexpr (kShape.pass == Pass::kQuery) rows.load_terms(walk.task(), row_terms);
  ThreadRowSums sums{rows.score_factor()};
  Accumulator<kMakesProducts ? kProductColumns : 16> d_products;
  Accumulator<kShape.makes_d_value() ? kValueColumns : 16> d_value;
  d_products.clear(), d_value.clear();
  Rows::Shares shares;
  shares.clear();
  do {
    auto step = next;
    step.flags |= far_rows_flag(params);  // Read anew, since holding it makes fp32 spill.
    const Task task = walk.task();
    const ColumnTiles& tiles = storage.columns[stage];
    next = walk.next().for_all_lanes();
    const auto pairs = rows.pairs_of(task, step, row_terms, tiles.terms);
    await_tiles();
    if constexpr (kShape.stages > 1) load_next();

    Rows::Tile scores, d_weights{};
    times_transposed<kShape.head_size>(&scores, storage.row_products, rows.first_row,
                                       tiles.products);
    if constexpr (Rows::kWeighsFirst && !kShape.sums_rows())
      pairs.weigh(scores, rows.on_rows(rows.score, task));
    if constexpr (kShape.needs_d_scores()) {
      times_transposed<kShape.value_size>(&d_weights, storage.row_values, rows.first_row,
                                          tiles.values);
    }
    if constexpr (kShape.sums_rows()) {
      pairs.add_to(sums, scores, d_weights);
    } else if constexpr (Rows::kWeighsFirst) {
      pairs.differentiate(scores, d_weights);
    } else {
      pairs.weigh_and_differentiate(scores, d_weights, rows.on_rows(rows.score, task), shares);
    }
    RegisterTile<Element, kColumns> weights, d_scores;
    weights.round_from(scores), d_scores.round_from(d_weights);
    if constexpr (kMakesAll) storage.d_scores.write_warp_rows(rows.first_row, d_weights);
    if constexpr (kShape.makes_d_value()) {
      add_times(&d_value, &weights, tiles.values, slice * kValueColumns);
    }
    if constexpr (kMakesProducts) {
      add_times(&d_products, &d_scores, tiles.products, slice * kProductColumns);
    }
    if constexpr (kMakesAll || kShape.stages == 1) __syncthreads();
    if constexpr (kShape.stages == 1) load_next();
    if constexpr (kMakesAll) add_to_query(params, storage, task, step.columns, warp);
  } while (!next.is(Step::kStop));

  const auto unstaged = [](Coordinates) {};
  if constexpr (kShape.sums_rows()) rows.store_sums(walk.task(), sums);
  if constexpr (kMakesProducts) {
    rows.store<false>(walk.task(), d_products, slice * kProductColumns, unstaged);
  }
  if constexpr (kShape.makes_d_value()) {
    rows.store<true>(walk.task(), d_value, slice * kValueColumns, unstaged);
  }
  shares.flush(params.captured);
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kThreads, kShape.blocks_per_sm())
    foveate_backward(const __grid_constant__ BackwardParams params,
                     const __grid_constant__ Mask mask, const __grid_constant__ Score score,
                     const __grid_constant__ Dropout dropout) {
  extern __shared__ Storage shared[];
  await_earlier_kernels();
  if (kShape.sums_rows() && *params.terms.doubts == 0) return;
  const int warp = warp_index(), down = kShape.warps.down;
  const Rows rows{
      params, mask, score, dropout, warp % down * kWarpRows, kSlices == 1 || warp < down};
  for (u32 ticket = blockIdx.x; ticket < params.walk.schedule.tasks; ticket += gridDim.x) {
    run_task(rows, shared[0], ticket, warp);
  }
}

}  // namespace foveate::instance
