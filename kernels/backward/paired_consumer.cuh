// The consumers, for heads whose gradients exceed one warpgroup's registers. Both have the same
// rows. The first makes the scores, or the weights if those will do, and the second the weights'
// gradients. Each hands its tile over if the other needs it. Then the first adds to the value's
// gradient and the second to the key's, or each to half of the query's.
#pragma once

#include "kernels/backward/rows.cuh"
#include "kernels/backward/storage.cuh"
#include "kernels/backward/store_scores.cuh"
#include "kernels/tile/matmul.cuh"

namespace foveate {

template <class Element, BackwardShape kShape, class Mask, class Score, class Dropout, bool kFirst>
struct PairedConsumer {
  static constexpr int kColumns = kShape.tile_columns;
  // The first can copy more, since it has no tile of the weights' gradients.
  static constexpr int kRoom =
      kShape.copied_columns + (kFirst && kShape.copied_columns > 0 ? kColumns : 0);
  static constexpr int kCopied = lesser(kRoom, kFirst ? kShape.head_size : kShape.value_size);
  static constexpr int kHeld = kShape.is_wide() ? kShape.held_columns() : kCopied;
  static constexpr bool kOfQuery = kShape.pass == Pass::kQuery;
  static constexpr bool kOfValue = kShape.by_key() && kFirst;
  static constexpr int kWidth = kShape.sums_rows() ? 16
                                : kOfQuery         ? kShape.head_size / 2
                                : kOfValue         ? kShape.value_size / kShape.launches()
                                                   : kShape.d_value_column();
  static constexpr int kFirstColumn = kOfQuery && !kFirst ? kWidth : 0;
  using Tile = Accumulator<kColumns>;
  using Storage = BackwardStorage<Element, kShape, Score>;
  using Rows = BackwardRows<Element, kShape, Mask, Score, Dropout>;

  const BackwardParams& params;
  Rows rows;
  Storage& storage;

  FOVEATE_INLINE void run() const {
    Accumulator<kWidth> gradient;
    gradient.clear();
    HeldColumns<Element, kHeld> held;
    OwnTerms row_terms[kThreadRows] = {};
    ThreadRowSums sums{};
    typename Rows::Shares shares;
    shares.clear();
    typename Storage::KeptAt kept_at;
    Cursor<1> handed_at;
    for (Cursor<kShape.stages> at;; at.advance(), handed_at.advance()) {
      const auto step = storage.await_step(at);
      if (step.is(Step::kStop)) return;
      const bool first = step.is(Step::kFirstOfTask), last = step.is(Step::kLastOfTask);
      const Task& task = storage.tasks[at.stage];
      if (first) {
        if constexpr (kShape.is_wide()) load_held(task, held);
        if constexpr (kOfQuery) rows.load_terms(task, row_terms);
        if constexpr (kShape.sums_rows()) sums = rows.begin_sums(task);
        storage.kept_ring.await(kept_at);
        if constexpr (kCopied > 0 && kFirst) {
          storage.row_products[kept_at.stage].read_warp_rows(rows.first_row, held);
        } else if constexpr (kCopied > 0) {
          storage.row_values[kept_at.stage].read_warp_rows(rows.first_row, held);
        }
      }

      Tile scores, d_weights;
      scores.clear(), d_weights.clear();
      if constexpr (kFirst) {
        start_times_transposed(scores, storage.row_products[kept_at.stage].by_columns(),
                               storage.column_products[at.stage], held);
      } else {
        start_times_transposed(d_weights, storage.row_values[kept_at.stage].by_columns(),
                               storage.column_values[at.stage], held);
      }
      const auto pairs = rows.pairs_of(task, step, row_terms, storage.column_terms[at.stage]);
      const OnRows<Score> score_rows = rows.on_rows(rows.score, task);
      if constexpr (kFirst) {
        await_matmul<0>(scores);
        if constexpr (Rows::kWeighsFirst && !kShape.sums_rows()) pairs.weigh(scores, score_rows);
        storage.handovers[0].give(handed_at, scores);
        if constexpr (kOfQuery) storage.handovers[1].take(handed_at, d_weights);
      } else {
        storage.handovers[0].take(handed_at, scores);
        await_matmul<0>(d_weights);
        if constexpr (kOfQuery) storage.handovers[1].give(handed_at, d_weights);
      }
      if (last) storage.kept_ring.release_for_warp(kept_at), kept_at.advance();

      if constexpr (kShape.sums_rows()) {
        if constexpr (!kFirst) pairs.weigh_for(sums, scores), pairs.add_to(sums, scores, d_weights);
      } else {
        if constexpr (Rows::kWeighsFirst) {
          pairs.differentiate(scores, d_weights);
        } else {
          pairs.weigh_and_differentiate(scores, d_weights, score_rows, shares);
        }
        RegisterTile<Element, kColumns> factors;
        factors.round_from(kOfValue ? scores : d_weights);
        start_adding(gradient, factors, at.stage, !first);
        if constexpr (kShape.stores_scores() && !kOfValue) {
          store_scores(params, task, rows.first_row, step.columns, factors);
        }
        await_matmul<0>(gradient);
      }
      const Task done = task;
      storage.release_columns(at);
      if (!last) continue;

      if constexpr (!kShape.sums_rows()) {
        rows.template store<kOfValue>(done, gradient, kFirstColumn, [](Coordinates) {});
        shares.flush(params.captured);
      } else if constexpr (!kFirst) {
        rows.store_sums(done, sums);
      }
    }
  }

 private:
  FOVEATE_INLINE void start_adding(Accumulator<kWidth>& gradient,
                                   const RegisterTile<Element, kColumns>& rounded, u32 stage,
                                   bool accumulate) const {
    const int slab = kShape.launches() > 1 ? params.first_slab : kFirstColumn / kSlabColumns;
    if constexpr (kOfValue) {
      start_matmul<Element, kColumns, true>(gradient, rounded,
                                            storage.column_values[stage].by_rows(slab), accumulate);
    } else {
      start_matmul<Element, kColumns, true>(
          gradient, rounded, storage.column_products[stage].by_rows(slab), accumulate);
    }
  }

  // Shared memory has no room for them on their way.
  FOVEATE_INLINE void load_held(const Task& task, auto& held) const {
    const StridedRows& from = params.row_inputs[kFirst ? 0 : 1];
    const int first_column = kShape.head_size - kHeld + column_in_tile(0);
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const Coordinates at =
          coordinates_of<kShape.by_key()>(params, task, rows.position(task, row).query);
      const u16* line = as_base(from.row<u16>(at.batch, at.head, at.row) + first_column);
      const bool real = at.row < params.walk.real_queries<kShape.has_ends>();
      const int left = real ? from.columns - first_column : 0;
      FOVEATE_UNROLL for (int column = 0; column < kHeld; column += 8) {
        held.steps[column / 16][column / 8 % 2 * 2 + row] = load_pair(line + column, left - column);
      }
    }
  }
};

}  // namespace foveate
