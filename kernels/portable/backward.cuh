// Attention backward on `mma.sync` and `cp.async`. The generated source defines Element, kShape,
// Mask, Score and Dropout in namespace `instance`, and then includes this file.
//
// As on Hopper, a task keeps its rows' two tiles, and the columns' two stream past. A step's
// columns may be in two parts, which a warp takes in turn or, if the shape is paired, two warps
// side by side. Those pass their weights and scores' gradients through shared memory.
#pragma once

#include "kernels/backward/helpers.cuh"
#include "kernels/backward/rows.cuh"
#include "kernels/portable/gradients.cuh"
#include "kernels/portable/steps.cuh"

namespace foveate::instance {

static_assert(kStrips <= 2 && kParts <= 2);
// A burst of atomic additions would hold up all warps at once.
constexpr bool kSpreadsSums = kMakesAll && kShape.paired && kShape.stages > 1 &&
                              sizeof(Element) == 2 && QueryPatch::kWhole &&
                              (QueryPatch::kCount == kWarps);

// The arithmetic between the matmuls takes a part for a whole tile.
constexpr BackwardShape kPartShape = [] {
  BackwardShape part = kShape;
  part.tile_columns = kPartColumns, part.run_columns = lesser(kShape.run_columns, kPartColumns);
  return part;
}();
using Rows = BackwardRows<Element, kPartShape, Mask, Score, Dropout>;

// A warp's state for 16 rows of scores.
struct Strip {
  Rows rows;
  OwnTerms terms[kThreadRows] = {};
  ThreadRowSums sums{};
  Rows::Shares shares;

  FOVEATE_INLINE Rows::Pairs pairs_of(const Task& task, const TileStep<TileColumns>& step,
                                      const ColumnTiles& tiles, int part) const {
    TileStep<Rows::TileColumns> own{{step.flags}};
    FOVEATE_UNROLL for (int run = 0; run < Rows::TileColumns::kRuns; ++run) {
      const u32 start = step.columns.key_in(part * kPartColumns + run * kShape.run_columns);
      own.columns.starts[run] =
          kParts == 1 ? start : lesser<u32>(start, rows.params.walk.schedule.keys);
    }
    Rows::Pairs pairs = rows.pairs_of(task, own, terms, tiles.terms[part]);
    if (kParts > 1 && step.is(Step::kStoredBits)) {  // They are the whole tile's.
      FOVEATE_UNROLL for (auto& bits : pairs.kept.rows) bits >>= part * Rows::Tile::kSlots;
    }
    return pairs;
  }

  FOVEATE_INLINE void weigh(const Rows::Pairs& pairs, Rows::Tile& scores) const {
    if constexpr (Rows::kWeighsFirst && !kShape.sums_rows()) {
      pairs.weigh(scores, rows.on_rows(rows.score, pairs.task));
    }
  }

  FOVEATE_INLINE void differentiate(const Rows::Pairs& pairs, Rows::Tile& scores,
                                    Rows::Tile& d_weights) {
    if constexpr (kShape.sums_rows()) {
      pairs.weigh_for(sums, scores), pairs.add_to(sums, scores, d_weights);
    } else if constexpr (Rows::kWeighsFirst) {
      pairs.differentiate(scores, d_weights);
    } else {
      pairs.weigh_and_differentiate(scores, d_weights, rows.on_rows(rows.score, pairs.task),
                                    shares);
    }
  }
};

// A warp's first part of a step also awaits its tiles, and with two stages calls `load_next`.
template <bool kFirst>
FOVEATE_INLINE void run_part(auto& storage, const ColumnTiles& tiles, const Task& task,
                             const TileStep<TileColumns>& step, int part, Strip* strips,
                             RowPatches& patches, auto load_next) {
  const int row = strips[0].rows.first_row, column = part * kPartColumns;
  const auto& products = tiles.products.rows_from<kPartColumns>(column);
  const auto& values = tiles.values.rows_from<kPartColumns>(column);
  const Rows::Pairs first = strips[0].pairs_of(task, step, tiles, part);
  const Rows::Pairs pairs[] = {first,
                               kStrips > 1 ? strips[1].pairs_of(task, step, tiles, part) : first};
  if constexpr (kFirst) await_tiles();

  Rows::Tile scores[kStrips], d_weights[kStrips] = {};
  times_transposed<kShape.head_size, kStrips>(scores, storage.row_products, row, products);
  // Behind a matmul, its addresses are worked out while the tensor cores are busy.
  if constexpr (kFirst && kShape.stages > 1) load_next();
  FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) strips[i].weigh(pairs[i], scores[i]);
  if constexpr (kShape.needs_d_scores()) {
    times_transposed<kShape.value_size, kStrips>(d_weights, storage.row_values, row, values);
  }
  RegisterTile<Element, kPartColumns> weights[kStrips], d_scores[kStrips];
  FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
    strips[i].differentiate(pairs[i], scores[i], d_weights[i]);
    weights[i].round_from(scores[i]), d_scores[i].round_from(d_weights[i]);
    const int own_row = strips[i].rows.first_row;
    if constexpr (kShape.paired) storage.weights.write_warp_rows(own_row, scores[i], column);
    if constexpr (kMakesAll || kShape.paired) {
      storage.d_scores.write_warp_rows(own_row, d_weights[i], column);
    }
  }
  if constexpr (!kShape.paired) patches.add(weights, d_scores, values, products);
}

FOVEATE_INLINE void run_task(const Rows& rows, auto& storage, u32 ticket, u32 warp) {
  const BackwardParams& params = rows.params;
  Steps<kShape.walk()> steps(params.walk, ticket);
  if (!steps.exist() || !has_work<kShape>(params, steps.task())) return;
  load_rows(params, storage, steps.task());
  const auto& next = steps.latest();
  u32 stage = 0;
  // After the last step this loads zeros, which costs less than a branch in every step.
  const auto load_next = [&] {
    load_columns(params, storage.columns[stage], steps.task(), next.columns);
  };
  steps.advance();
  load_next();

  Strip strips[] = {{rows}, {rows}};
  FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
    Strip& strip = strips[i];
    strip.rows.first_row += i * kWarpRows;
    if constexpr (kShape.pass == Pass::kQuery) strip.rows.load_terms(steps.task(), strip.terms);
    if constexpr (kShape.sums_rows()) strips[i].sums = strips[i].rows.begin_sums(steps.task());
    strip.shares.clear();
  }
  RowPatches patches(warp);
  const int far_flag = uniform(far_rows_flag(params));
  // Without queries, `send_piece` would have nowhere to add its zeros.
  for (bool more = !kSpreadsSums || params.walk.schedule.keys > 0; more;
       more = !next.is(Step::kStop)) {
    auto step = next;
    step.flags |= far_flag;
    const Task task = steps.task();
    const ColumnTiles& tiles = storage.columns[stage];
    stage = (stage + 1) % kShape.stages;
    steps.advance();

    const int part = kShape.paired ? warp / kShape.warps.down : 0;
    run_part<true>(storage, tiles, task, step, part, strips, patches, load_next);
    if constexpr (kParts > 1 && !kShape.paired) {
      run_part<false>(storage, tiles, task, step, 1, strips, patches, load_next);
    }
    if constexpr (kMakesAll || kShape.paired || kShape.stages == 1) __syncthreads();
    if constexpr (kSpreadsSums) {
      const QueryPatch patch(params, storage, task, step.columns, warp);
      patches.add(storage, tiles, [&](int piece) { patch.send_piece(piece, RowPatches::kSteps); });
    } else if constexpr (kShape.paired) {
      patches.add(storage, tiles, Nothing{});
      if constexpr (kShape.stages == 1) __syncthreads();
    }
    if constexpr (kShape.stages == 1) load_next();
    if constexpr (kMakesAll && !kSpreadsSums)
      add_to_query(params, storage, task, step.columns, warp);
  }

  patches.store(rows, steps.task());
  FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
    if constexpr (kShape.sums_rows()) strips[i].rows.store_sums(steps.task(), strips[i].sums);
    strips[i].shares.flush(params.captured);
  }
  await_tiles();
}

extern "C" __global__ void __launch_bounds__(kThreads, kShape.blocks_per_sm())
    foveate_backward(const __grid_constant__ BackwardParams params,
                     const __grid_constant__ Mask mask, const __grid_constant__ Score score,
                     const __grid_constant__ Dropout dropout) {
  extern __shared__ Storage shared[];
  await_earlier_kernels();
  if (kShape.sums_rows() && *params.terms.doubts == 0) return;
  const u32 warp = warp_index(), down = kShape.warps.down;
  const Rows rows{params,
                  mask,
                  score,
                  dropout,
                  static_cast<int>(warp % down * kStrips * kWarpRows),
                  kShape.warps.slices == 1 || kShape.paired || warp < down};
  for (u32 ticket = blockIdx.x; ticket < params.walk.schedule.tasks; ticket += gridDim.x) {
    run_task(rows, shared[0], ticket, warp);
  }
}

}  // namespace foveate::instance
