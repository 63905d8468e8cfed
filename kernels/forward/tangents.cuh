// A strip's tangents, between the matmuls of either forward loop. See params/tangents.h.
#pragma once

#include "kernels/forward/epilogue.cuh"
#include "kernels/params/tangents.h"

namespace foveate {

// It holds kColumns of the output's. Its softmax must search for the maximum in every step.
template <class Element, ForwardShape kShape, int kColumns>
class Tangents {
 public:
  using Scores = Accumulator<kShape.tile_keys>;
  using Out = Accumulator<kColumns>;

  // The loop's matmuls write the first and the last, and read the second.
  Scores scores;
  RegisterTile<Element, kShape.tile_keys> weights;
  Out out;

  FOVEATE_INLINE void clear() {
    scores.clear(), out.clear(), weights.round_from(scores), begin_task();
  }

  FOVEATE_INLINE void begin_task() {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) weighted_[row] = mean_[row] = 0;
  }

  // In place of `modify_scores`.
  template <class Score>
  FOVEATE_INLINE void modify(const TangentParams& given, Scores& primal, const Score& score,
                             const auto& on, const auto& columns) {
    visit_scores(primal, scores, score, on, columns, NoBias{},
                 [&](float& value, float& tangent, int, int, const auto& result) {
                   value = score_in(result), tangent *= given.slope_factor;
                   if constexpr (requires { result.slope; }) {
                     if (tangent != 0) tangent *= result.slope;
                     FOVEATE_UNROLL for (int read = 0; read < Score::kReads; ++read) {
                       const CapturedShare share = result.reads[read];
                       tangent += share.amount * __ldg(given.captured + share.offset);
                     }
                   }
                 });
  }

  // After the softmax's update, with its arguments. It overwrites the primal scores.
  FOVEATE_INLINE void weigh(const OnlineSoftmax& softmax, Scores& primal, float scale, auto drop) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      weighted_[row] *= softmax.rescale[row];
    }
    primal.for_each([&](float& power, int row, int slot) {
      power = softmax.power_of(power, row, scale);
      float& tangent = scores.at(row, slot);
      if (power == 0) tangent = 0;  // A masked pair's may be NaN.
      weighted_[row] = fmaf(power, tangent, weighted_[row]);
    });
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      shift_[row] = move_mean(mean_[row], sum_lanes<kQuad>(weighted_[row]),
                              sum_lanes<kQuad>(softmax.sum[row]));
    }
    scores.for_each([&](float& tangent, int row, int slot) {
      tangent = drop(row, slot) ? 0 : primal.at(row, slot) * (tangent - mean_[row]);
    });
    weights.round_from(scores);
  }

  // Once the primal output has been rescaled.
  FOVEATE_INLINE void rescale(const OnlineSoftmax& softmax, Out& primal) {
    follow(primal, softmax.rescale, shift_);
  }

  // Stores the tangent of `lse`, and yields the shifts for `store_output`.
  FOVEATE_INLINE void finish_rows(const DualParams& params,
                                  const Epilogue<Element, kShape>& epilogue, const Task& task,
                                  const OnlineSoftmax& softmax,
                                  float (&shifts)[kThreadRows]) const {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const RowPosition at = epilogue.position(task, row);
      if (params.tangents.lse != nullptr && epilogue.places().is_real(at)) {
        params.tangents.lse[epilogue.places().number(at)] = mean_[row];
      }
      shifts[row] = 0;
      if (const Results& results = params.results; results.sinks.given()) {
        const float lse = softmax.maximum[row] * results.score_factor +
                          approximate(op::Log{}, sum_lanes<kQuad>(softmax.sum[row]));
        shifts[row] =
            shift_for_sink(results.sinks, params.tangents.sinks, at.head, lse, mean_[row]);
      }
    }
  }

  // Once the primal output has been multiplied by its normalisers.
  FOVEATE_INLINE void store_output(const TangentParams& given,
                                   const Epilogue<Element, kShape>& epilogue, const Task& task,
                                   Out& primal, const float (&normalisers)[kThreadRows],
                                   const float (&shifts)[kThreadRows], int first_column = 0) {
    follow(primal, normalisers, shifts);
    epilogue.store_in(given.out, task, out, first_column);
  }

 private:
  FOVEATE_INLINE void follow(Out& primal, const float (&factors)[kThreadRows],
                             const float (&shifts)[kThreadRows]) {
    out.for_each([&](float& value, int row, int slot) {
      value = fmaf(shifts[row], primal.at(row, slot), value * factors[row]);
    });
  }

  float weighted_[kThreadRows];  // Of this thread's columns.
  float mean_[kThreadRows], shift_[kThreadRows];
};

struct NoTangents {};

}  // namespace foveate
