// Forward mode. With weights p, values v and the scores' tangents t, the output's tangent is the
// sum of p (t - mean) v + p dv, where `mean` is that of t under p, and also the tangent of `lse`.
//
// The loops keep that sum about the mean so far, and move it along with the mean, as they rescale
// the output. Taking the mean off at the end would lose whatever the tangents have in common.
#pragma once

#include "kernels/expr/ops.h"
#include "kernels/params/sinks.h"

namespace foveate {

// Returns how much of the output so far its tangent gains by that.
FOVEATE_INLINE float move_mean(float& mean, float weighted_tangents, float weights) {
  const float old = mean;
  mean = weights == 0 ? 0 : weighted_tangents / weights;
  return old - mean;
}

// The same for a row's sink, which takes a share of the weights.
FOVEATE_INLINE float shift_for_sink(const Sinks& sinks, const Sinks& tangents, int head, float lse,
                                    float mean) {
  if (lse == -infinity()) return 0;
  const float share = op::apply(op::Sigmoid{}, sinks.of(head) - lse);
  return share * (mean - (tangents.given() ? tangents.of(head) : 0));
}

}  // namespace foveate
