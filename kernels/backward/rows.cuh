// What a warp does for its 16 rows, between the matmuls and after them. Both paths share it.
#pragma once

#include "kernels/backward/captured.cuh"
#include "kernels/backward/parts.cuh"
#include "kernels/selected/round_sums.cuh"
#include "kernels/tile/row_sums.cuh"

namespace foveate {

template <class Element, BackwardShape kShape, class Mask, class Score, class Dropout>
struct BackwardRows {
  static constexpr int kColumns = kShape.tile_columns;
  using Tile = Accumulator<kColumns>;
  using TileColumns = Columns<kColumns, kShape.run_columns>;
  using Shares =
      Choose<kShape.sums_bias(), BiasSums<Score, kColumns, kShape.exact_sums != 0>,
             CapturedShares<Score, kColumns, kShape.exact_sums != 0, kShape.leaves_bias != 0>>;
  static constexpr bool kHasShares =
      (kShape.makes_d_query() || kShape.sums_bias()) && !Shares::kNone;
  // Whether the weights are all that the scores' gradients need, so that they can be made first.
  static constexpr bool kWeighsFirst = kShape.plain_score || (Score::kUnitSlope && !kHasShares);
  static constexpr int kMasking =
      Step::kEvaluateMask |
      (kShape.selects() ? Step::kSomePicked | Step::kNothingPicked : Step::kStoredBits);

  const BackwardParams& params;
  const Mask& mask;
  const Score& score;
  const Dropout& dropout;
  int first_row;              // In the tile.
  bool sums_captured = true;  // Of the warps with the same rows, one does.

  // A step's arithmetic. It leaves the weights in `scores`, and the scores' gradients in
  // `d_weights`.
  struct Pairs {
    const BackwardRows& self;
    const Task& task;
    TileColumns columns;
    const OwnTerms (&row_terms)[kThreadRows];
    const ColumnTerms<kColumns>& column_terms;
    bool partial, far;
    KeptBits<kColumns> kept{{~0U, ~0U}}, undropped;

    // These two are for kWeighsFirst.
    template <class Bias = NoBias>
    FOVEATE_INLINE void weigh(Tile& scores, const OnRows<Score>& on, const Bias& bias = {}) const {
      if constexpr (!kShape.plain_score) modify_scores(scores, self.score, on, columns, bias);
      if (partial) {
        kept.apply(scores);
        if (kShape.plain_score && far) {
          correct(scores, [](float score, float shift) { return score - shift; });
        }
      }
      const float scale = self.params.factor * kLog2E;
      scores.for_each([&](float& value, int row, int slot) {
        value = kShape.plain_score ? approximate(op::Exp2{}, fmaf(value, scale, -lse(row, slot)))
                                   : approximate(op::Exp{}, value - lse(row, slot));
      });
    }

    FOVEATE_INLINE void differentiate(Tile& weights, Tile& d_weights) const {
      if constexpr (kShape.needs_d_scores()) scale_far_rows(d_weights);
      d_weights.for_each([&](float& value, int row, int slot) {
        value = d_score(weights.at(row, slot), value, row, slot);
      });
      if constexpr (kShape.makes_d_value()) scale_far_rows(weights);
    }

    // In the place of `weigh`, for a score with a slope. It leaves the weights times their slopes
    // in `scores`. The far rows of `rounded` are still to be scaled.
    template <class Bias>
    FOVEATE_INLINE void weigh_with_slopes(Tile& scores, RegisterTile<Element, kColumns>& rounded,
                                          const OnRows<Score>& on, const Bias& bias) const {
      Tile weights;
      const auto visit = [&](float& value, float& weight, int row, int slot, auto derived) {
        weight = approximate(op::Exp{}, derived.score - lse(row, slot));
        value = weight == 0 ? 0 : weight * derived.slope;  // The slope of -inf may be NaN.
        if (kShape.drops && !undropped.has(row, slot)) weight = 0;
      };
      visit_scores(scores, weights, self.score, on, columns, bias, visit);
      rounded.round_from(weights);
      if (!partial) return;
      scores.for_each([&](float& value, int row, int slot) {
        if (!kept.has(row, slot)) value = 0, rounded.clear(row, slot);
      });
    }

    template <class Bias = NoBias>
    FOVEATE_INLINE void weigh_and_differentiate(Tile& scores, Tile& d_weights,
                                                const OnRows<Score>& on, Shares& shares,
                                                const Bias& bias = {}) const {
      if constexpr (kShape.needs_d_scores()) scale_far_rows(d_weights);
      typename Shares::Diagonals diagonals;
      const auto visit = [&](float& value, float& gradient, int row, int slot, auto derived) {
        value = kept.has(row, slot) ? approximate(op::Exp{}, derived.score - lse(row, slot)) : 0;
        const float d = d_score(value, gradient, row, slot);
        if constexpr (kHasShares) {
          shares.add(self.params.captured, diagonals, row, slot, self.sums_captured ? d : 0,
                     derived);
        }
        gradient = d == 0 ? 0 : d * derived.slope;  // A masked pair's slope may be NaN.
      };
      visit_scores(scores, d_weights, self.score, on, columns, bias, visit);
      if constexpr (kHasShares) {
        shares.end_step(self.params.captured, diagonals, self.score, on, columns.starts[0]);
      }
      if constexpr (kShape.makes_d_value()) scale_far_rows(scores);
    }

    // These two are for kSums.
    template <class Bias = NoBias>
    FOVEATE_INLINE void weigh_for(ThreadRowSums& sums, Tile& scores, const Bias& bias = {}) const {
      if constexpr (!kShape.plain_score) {
        modify_scores(scores, self.score, self.on_rows(self.score, task), columns, bias);
      }
      if (partial || sums.searches) kept.apply(scores), sums.search(scores);
      sums.weigh(scores);
    }

    FOVEATE_INLINE void add_to(ThreadRowSums& sums, Tile& weights, Tile& d_weights) const {
      d_weights.for_each([&](float& value, int row, int slot) { drop(value, row, slot); });
      sums.add_gradients(weights, d_weights);
    }

    FOVEATE_INLINE void scale_far_rows(auto& tile) const {
      if (!kShape.plain_score && far) {
        correct(tile, [](float value, float factor) { return value * factor; });
      }
    }

    // Far rows are rare, so their corrections stay in global memory.
    template <class Combine>
    FOVEATE_INLINE void correct(auto& tile, Combine combine) const {
      const float* corrections = self.params.terms.corrections + terms_at(self.params, task, 0);
      tile.for_each([&](float& value, int row, int slot) {
        // Offsets from a run's start are constants, and need no registers.
        constexpr int kRunSlots = TileColumns::kRunSlots;
        const u32 first = kShape.by_key() ? columns.key(slot - slot % kRunSlots).index()
                                          : self.padded_query(task, row);
        const int offset = kShape.by_key() ? slot % kRunSlots / 2 * 8 + slot % 2 : 0;
        value = combine(value, (corrections + first)[offset]);
      });
    }

    FOVEATE_INLINE static float of_column(const float* values, int slot) {
      const float2 two = *reinterpret_cast<const float2*>(values + column_in_tile(slot & ~1));
      return slot % 2 == 0 ? two.x : two.y;
    }
    FOVEATE_INLINE float lse(int row, int slot) const {
      return kShape.by_key() ? of_column(column_terms.lse, slot) : row_terms[row].lse;
    }
    FOVEATE_INLINE float delta(int row, int slot) const {
      return kShape.by_key() ? of_column(column_terms.delta, slot) : row_terms[row].delta;
    }
    FOVEATE_INLINE bool drop(float& d_weight, int row, int slot) const {
      const bool dropped = kShape.drops && !undropped.has(row, slot);
      if constexpr (kShape.drops) d_weight = dropped ? 0 : d_weight * self.params.kept_scale;
      return dropped;
    }
    FOVEATE_INLINE float d_score(float& weight, float d_weight, int row, int slot) const {
      const bool dropped = drop(d_weight, row, slot);
      const float result = weight * (d_weight - delta(row, slot));
      if (dropped) weight = 0;
      return result;
    }
  };

  // It evaluates the masks, which needs no scores.
  FOVEATE_INLINE Pairs pairs_of(const Task& task, const auto& step,
                                const OwnTerms (&row_terms)[kThreadRows],
                                const ColumnTerms<kColumns>& column_terms) const {
    Pairs pairs{*this,
                task,
                step.columns,
                row_terms,
                column_terms,
                step.is(kMasking | Step::kFarRows | Step::kRaggedRows),
                step.is(Step::kFarRows)};
    // On Hopper, one branch in most steps is quicker than three. Elsewhere it costs registers.
    if (kShape.warps.portable() || pairs.partial) {
      pairs.kept = kept_in(task, step);
      if (has_ragged_rows<kShape>(params, task)) {
        pairs.partial = true;
        FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
          if (!is_real(position(task, row).query)) pairs.kept.rows[row] = 0;
        }
      }
    }
    if constexpr (kShape.drops) {
      pairs.undropped.evaluate(dropout, on_rows(dropout, task), step.columns,
                               params.walk.schedule.keys);
    }
    return pairs;
  }

  FOVEATE_INLINE KeptBits<kColumns> kept_in(const Task& task, const auto& step) const {
    KeptBits<kColumns> kept{{~0U, ~0U}};
    if constexpr (kShape.selects()) {
      if (step.is(kMasking)) kept = picked(task, step);
    } else if (step.is(Step::kStoredBits)) {
      kept.load(params.walk.stored_bits.of_tile(step.slot(), kShape.tile_rows()),
                2 * first_row + lane_index());
    } else if (step.is(Step::kEvaluateMask)) {
      kept.evaluate(mask, on_rows(mask, task), step.columns, params.walk.schedule.keys);
    }
    return kept;
  }

  FOVEATE_INLINE KeptBits<kColumns> picked(const Task& task, const auto& step) const {
    const int own[] = {position(task, 0).query, position(task, 1).query};
    if constexpr (kShape.by_key()) {
      return step.by_key(mask, task.batch, own);
    } else {
      return step.by_query(mask.sight, task.batch, [&](int row) {
        return query_in_tensors<kShape>(params, task, own[row]).row;
      });
    }
  }

  FOVEATE_INLINE void load_terms(const Task& task, OwnTerms (&terms)[kThreadRows]) const {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const i64 index = terms_at(params, task, padded_query(task, row));
      terms[row] = {params.terms.lse[index], params.terms.delta[index]};
    }
  }

  // The whole warp calls this.
  FOVEATE_INLINE ThreadRowSums begin_sums(const Task& task) const {
    float lse[kThreadRows] = {};
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const u32 query = position(task, row).query;
      if (is_real_query<kShape>(params, query))
        lse[row] = params.inputs.lse[number_of(task, query)];
    }
    ThreadRowSums sums{score_factor()};
    sums.start_from(lse);
    return sums;
  }

  // Only those of doubtful rows, so that no result depends on the height of a tile.
  FOVEATE_INLINE void store_sums(const Task& task, const ThreadRowSums& all) const {
    all.finish([&](int row, RowSums sums) {
      const u32 query = position(task, row).query;
      if (!is_doubtful<kShape>(params, task, query)) return;
      const i64 number = number_of(task, query);
      const int head = query_in_tensors<kShape>(params, task, query).head;
      if (RowSums* so_far = params.partial_keys.sums; so_far != nullptr) {
        so_far[number] = so_far[number].joined(sums, score_factor());
      } else {
        params.terms.set(terms_at(params, task, query),
                         params.inputs.terms(number, head, sums, score_factor()),
                         kShape.plain_score);
      }
    });
  }

  template <class Functor>
  FOVEATE_INLINE OnRows<Functor> on_rows(const Functor& functor, const Task& task) const {
    return OnRows<Functor>::at(functor, [&](int row) { return position(task, row); });
  }

  // Scales and stores a gradient's columns from `first_column` on. Where the shape stages its
  // output, `send(place of the first row)` does the last.
  template <bool kOfValue, int kWidth, class Send>
  FOVEATE_INLINE void store(const Task& task, Accumulator<kWidth>& gradient, int first_column,
                            Send send) const {
    const float factor = kOfValue ? params.kept_scale : params.factor;
    gradient.scale_rows({factor, factor});
    const int among_gradients = (kOfValue ? kShape.d_value_column() : 0) + first_column;
    if constexpr (kShape.selects() && kShape.by_key()) {
      return ChosenKeySums<Element, kShape>::add(params, task, first_row, among_gradients,
                                                 gradient);
    }
    if (task.split != Task::kWhole) {
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        float* part = Parts<Element, kShape>::row(params, task.split, first_row + row_in_warp(row));
        gradient.template store_row<true, 0>(row, part + among_gradients, kWidth);
      }
      return;
    }
    Coordinates at = coordinates_of<kShape.by_key()>(params, task, row_of(task, first_row));
    if (params.walk.schedule.member_batches > 1) at.batch = 0;
    if constexpr (kShape.stages_output()) return send(at);
    const StridedRows& to = kOfValue ? params.d_value : d_products_of<kShape>(params);
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      at.row = position(task, row).query;
      if (!is_real_query<kShape>(params, at.row)) continue;
      const auto [index, head, batch] = bundles_of<kShape>(params).in_tensors(at);
      gradient.template store_row<kShape.aligned_output != 0,
                                  kShape.warps.slices <= 1 && !kShape.is_wide() ? 16 : kWidth>(
          row, to.row<Element>(batch, head, index) + first_column, to.columns - first_column);
    }
  }

  FOVEATE_INLINE static int row_of(const Task& task, u32 in_tile) {
    return kShape.order().query_of(task.first_query + in_tile);
  }
  FOVEATE_INLINE RowPosition position(const Task& task, int row) const {
    return {task.batch, task.first_head, row_of(task, first_row + row_in_warp(row))};
  }
  // Among the forward pass's statistics.
  FOVEATE_INLINE i64 number_of(const Task& task, u32 row) const {
    const Coordinates at = query_in_tensors<kShape>(params, task, row);
    const u32 queries = params.walk.schedule.queries / bundles_of<kShape>(params).rows;
    return stream_of<kShape>(params, at) * queries + at.row;
  }
  FOVEATE_INLINE float score_factor() const { return kShape.plain_score ? params.factor : 1; }
  // Rows past the end share the first terms of the padding.
  FOVEATE_INLINE u32 padded_query(const Task& task, int row) const {
    return lesser<u32>(position(task, row).query, params.walk.schedule.queries);
  }
  FOVEATE_INLINE bool is_real(u32 row) const { return row < params.walk.schedule.queries; }
};

}  // namespace foveate
