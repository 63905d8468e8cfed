// What the backward kernel's warps share, and the thread that fills it.
//
// A task keeps its rows' two tiles, and the columns' two stream past. "Products" are the tiles
// whose product is the score: query and key. "Values" are the output's gradient and the value. With
// Pass::kBias, it keeps a tile of the bias, and all four stream.
#pragma once

#include "kernels/backward/handover.cuh"
#include "kernels/backward/relay.cuh"
#include "kernels/selected/bundles.cuh"
#include "kernels/selected/picks.cuh"
#include "kernels/tile/bias_tile.cuh"
#include "kernels/tile/ended_map.cuh"
#include "kernels/walk/scheduler.cuh"

namespace foveate {

template <class Element, BackwardShape kShape, class Score>
struct BackwardStorage {
  using RowProducts =
      SharedTile<Element, kShape.tile_rows(), kShape.head_size - kShape.held_columns()>;
  using RowValues =
      SharedTile<Element, kShape.tile_rows(), kShape.value_size - kShape.held_columns()>;
  using TileColumns = Columns<kShape.tile_columns, kShape.run_columns>;
  using QueuedStep = StepFor<TileColumns, kShape.tile_rows(),
                             kShape.selects() && kShape.by_key() ? kWarpRows : kShape.bundle_rows>;
  // Counts the buffers of what a task keeps.
  using KeptAt = Cursor<kShape.sums_bias() ? 1 : kShape.row_stages()>;
  struct NoTile {};

  RowProducts row_products[kShape.row_stages()];
  [[no_unique_address]] Choose<kShape.needs_d_scores(), RowValues[kShape.row_stages()], NoTile>
      row_values;
  SharedTile<Element, kShape.tile_columns, kShape.head_size> column_products[kShape.stages];
  SharedTile<Element, kShape.tile_columns, kShape.value_size> column_values[kShape.stages];
  [[no_unique_address]] BiasStages<Score, kShape.tile_rows(), kShape.tile_columns,
                                   kShape.bias_bytes, kShape.bias_stages()> bias;
  [[no_unique_address]] Choose<kShape.stages_output(),
                               SharedTile<Element, kShape.tile_rows(), kShape.staging_columns()>,
                               NoTile> staging;
  Choose<kShape.pass == Pass::kAll, SharedTile<Element, kShape.tile_rows(), kShape.tile_columns>,
         NoTile>
      d_scores[2];
  Choose<kShape.paired, Handover<kShape.tile_columns>, NoTile>
      handovers[greater(kShape.handed_tiles(), 1)];
  ColumnTerms<kShape.tile_columns> column_terms[kShape.stages];

  StepQueue<QueuedStep> queue;
  Task tasks[kShape.stages];
  QueuedStep steps[kShape.stages];
  Ring<kShape.sums_bias() ? 1 : kShape.row_stages()> kept_ring;
  Ring<kShape.stages> column_ring;
  Choose<kShape.relays, Relay<Element, kShape>, NoTile> relay;

  // All threads call this.
  FOVEATE_INLINE void init() {
    if (threadIdx.x == 0) {
      queue.init(kShape.relays ? 2 : 1);
      if constexpr (kShape.relays) relay.init();
      if constexpr (kShape.paired) {
        for (auto& handover : handovers) handover.init();
      }
      kept_ring.init(4 * kShape.warpgroups);
      column_ring.init(4 * kShape.warpgroups);
    }
    if constexpr (kShape.selects() && kShape.by_key()) {
      for (int i = 0; i < kShape.stages; ++i) column_products[i].clear(), column_values[i].clear();
    } else if constexpr (kShape.selects()) {
      for (int i = 0; i < kShape.row_stages(); ++i) row_products[i].clear(), row_values[i].clear();
    }
    fence_async_proxy();
    __syncthreads();
  }

  // The consumers' warps call these.
  FOVEATE_INLINE auto await_step(Cursor<kShape.stages> at) {
    column_ring.await(at);
    return with_uniform_flags<true>(steps[at.stage].of_warp());
  }
  FOVEATE_INLINE void release_columns(Cursor<kShape.stages> at) { column_ring.release_once(at); }
  // Even if the stage is there, this keeps ptxas from moving a matmul's wait above `tile`.
  FOVEATE_INLINE void keep_order(Cursor<kShape.stages> at, auto& tile) {
    tile.pin();
    column_ring.await(at);
  }
};

template <class Element, BackwardShape kShape, class Score>
FOVEATE_INLINE void run_loader(const BackwardParams& params, const Score& score,
                               BackwardStorage<Element, kShape, Score>& storage) {
  using Storage = BackwardStorage<Element, kShape, Score>;
  using TileColumns = typename Storage::TileColumns;
  typename decltype(storage.queue)::At queue_at;
  typename Storage::KeptAt kept_at;
  const int far_rows = far_rows_flag(params);
  const Walk& walk = params.walk;
  const int heads = bundles_of<kShape>(params).heads;
  const int real_rows = walk.real_queries<kShape.has_ends>(),
            real_columns = walk.real_keys<kShape.has_ends>();
  const EndedMap<kShape.has_ends> row_products(params.row_products, real_rows, walk, 0),
      row_values(params.row_values, real_rows, walk, 1),
      column_products(params.column_products, real_columns, walk, 2),
      column_values(params.column_values, real_columns, walk, 3);
  for (Cursor<kShape.stages> at;; at.advance()) {
    Task task;
    typename Storage::QueuedStep step;
    storage.queue.pop(queue_at, task, step);
    step.flags |= far_rows | (has_ragged_rows<kShape>(params, task) ? Step::kRaggedRows : 0);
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
    const auto join_rows = [&](u32 stage, Barrier& done) {
      if constexpr (kShape.selects() && !kShape.by_key()) {
        join_bundles<kShape.bundle_rows>(storage.row_values[stage], params.row_values, task, heads,
                                         done);
        join_bundles<kShape.bundle_rows>(storage.row_products[stage], params.row_products, task,
                                         heads, done);
        return;
      }
      const Coordinates own = row_products.place(coordinates_of<kShape.by_key()>(params, task, 0));
      const auto rows = runs_of_rows<kShape.order()>(task.first_query);
      if constexpr (kShape.needs_d_scores()) {
        storage.row_values[stage].join_load(row_values.map(), own, done, rows);
      }
      storage.row_products[stage].join_load(row_products.map(), own, done, rows);
    };
    const auto join_bias = [&](u32 stage, Barrier& done) {
      storage.bias.join_load(stage, params.bias, score,
                             RowPosition{task.batch, task.first_head, task.first_query},
                             step.columns.starts[0], done);
    };
    kShape.sums_bias() ? join_rows(at.stage, loaded) : join_bias(at.stage, loaded);
    if constexpr (kShape.selects() && kShape.by_key()) {
      const auto query = [&](int run) {
        return static_cast<u32>(step.columns.starts[run]) / kShape.bundle_rows;
      };
      join_bundles<kShape.bundle_rows>(storage.column_products[at.stage], params.column_products,
                                       task, heads, loaded, query);
      join_bundles<kShape.bundle_rows>(storage.column_values[at.stage], params.column_values, task,
                                       heads, loaded, query);
      loaded.arrive();
    } else {
      const Coordinates stream =
          column_products.place(coordinates_of<!kShape.by_key()>(params, task, 0));
      storage.column_values[at.stage].join_load(column_values.map(), stream, loaded, step.columns);
      storage.column_products[at.stage].load(column_products.map(), stream, loaded, step.columns);
    }

    if (step.is(Step::kFirstOfTask)) {
      Barrier& kept = storage.kept_ring.claim(kept_at);
      kShape.sums_bias() ? join_bias(0, kept) : join_rows(kept_at.stage, kept);
      kept.arrive();
      kept_at.advance();
    }
  }
}

}  // namespace foveate
