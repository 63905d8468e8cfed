// What the backward kernel's warps share, and the thread that fills it.
//
// A task keeps its rows' two tiles, and the columns' two stream past. "Products" are the tiles
// whose product is the score: query and key. "Values" are the output's gradient and the value.
#pragma once

#include "kernels/backward/places.cuh"
#include "kernels/tile/shared_tile.cuh"
#include "kernels/walk/scheduler.cuh"

namespace foveate {

template <class Element, BackwardShape kShape>
struct BackwardStorage {
  using RowProducts = SharedTile<Element, kShape.tile_rows(), kShape.head_size>;
  using RowValues = SharedTile<Element, kShape.tile_rows(), kShape.value_size>;
  using TileColumns = Columns<kShape.tile_columns, kShape.run_columns>;
  struct NoTile {};

  RowProducts row_products;
  [[no_unique_address]] Choose<kShape.needs_d_scores(), RowValues, NoTile> row_values;
  SharedTile<Element, kShape.tile_columns, kShape.head_size> column_products[kShape.stages];
  SharedTile<Element, kShape.tile_columns, kShape.value_size> column_values[kShape.stages];
  [[no_unique_address]] Choose<kShape.stages_output(),
                               SharedTile<Element, kShape.tile_rows(), kShape.staging_columns()>,
                               NoTile> staging;
  Choose<kShape.pass == Pass::kAll, SharedTile<Element, kShape.tile_rows(), kShape.tile_columns>,
         NoTile>
      d_scores[2];
  ColumnTerms<kShape.tile_columns> column_terms[kShape.stages];

  StepQueue<TileColumns> queue;
  Task tasks[kShape.stages];
  TileStep<TileColumns> steps[kShape.stages];
  Ring<1> row_ring;
  Ring<kShape.stages> column_ring;

  // All threads call this.
  FOVEATE_INLINE void init() {
    if (threadIdx.x == 0) {
      queue.init();
      row_ring.init(kShape.tile_rows() / kWarpRows);
      column_ring.init(kShape.tile_rows() / kWarpRows);
    }
    fence_async_proxy();
    __syncthreads();
  }
};

template <class Element, BackwardShape kShape>
FOVEATE_INLINE void run_loader(const BackwardParams& params,
                               BackwardStorage<Element, kShape>& storage) {
  using TileColumns = typename BackwardStorage<Element, kShape>::TileColumns;
  typename StepQueue<TileColumns>::At queue_at;
  Cursor<1> row_at;
  const int far_rows = far_rows_flag(params);
  for (Cursor<kShape.stages> at;; at.advance()) {
    Task task;
    TileStep<TileColumns> step;
    storage.queue.pop(queue_at, task, step);
    step.flags |= far_rows;
    Barrier& loaded = storage.column_ring.claim(at);
    storage.tasks[at.stage] = task;
    storage.steps[at.stage] = step;
    if (step.is(Step::kStop)) return loaded.arrive();

    if constexpr (kShape.by_key()) {
      loaded.expect(kShape.tile_columns * kColumnTermsBytes);
      FOVEATE_UNROLL for (int run = 0; run < TileColumns::kRuns; ++run) {
        // Only a missing run can be unaligned, and it keeps nothing.
        const i64 first = terms_at(params, task, step.columns.starts[run] & ~3);
        const int to = run * kShape.run_columns;
        constexpr u32 kBytes = kShape.run_columns * sizeof(float);
        bulk_load(storage.column_terms[at.stage].lse + to, params.terms.lse + first, kBytes,
                  loaded);
        bulk_load(storage.column_terms[at.stage].delta + to, params.terms.delta + first, kBytes,
                  loaded);
      }
    }
    const Coordinates stream = coordinates_of<!kShape.by_key()>(params, task, 0);
    storage.column_values[at.stage].join_load(params.column_values, stream, loaded, step.columns);
    storage.column_products[at.stage].load(params.column_products, stream, loaded, step.columns);

    if (step.is(Step::kFirstOfTask)) {
      const Coordinates own = coordinates_of<kShape.by_key()>(params, task, 0);
      const auto rows = runs_of_rows<kShape.order()>(task.first_query);
      Barrier& rows_loaded = storage.row_ring.claim(row_at);
      if constexpr (kShape.needs_d_scores()) {
        storage.row_values.join_load(params.row_values, own, rows_loaded, rows);
      }
      storage.row_products.load(params.row_products, own, rows_loaded, rows);
      row_at.advance();
    }
  }
}

}  // namespace foveate
