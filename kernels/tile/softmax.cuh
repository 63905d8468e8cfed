// The online softmax of a thread's two rows.
#pragma once

#include "kernels/expr/approximate.cuh"
#include "kernels/tile/register_tile.cuh"

namespace foveate {

struct OnlineSoftmax {
  float maximum[kThreadRows];  // Within the slack of the true one.
  float sum[kThreadRows];      // Of this thread's columns.
  float rescale[kThreadRows];  // What earlier output must be multiplied by, if `grew`.
  bool grew;
  bool far_from_zero;

  FOVEATE_INLINE void reset() {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      maximum[row] = kLowestFloat;
      sum[row] = 0;
    }
    far_from_zero = true;
  }

  // Turns scores into weights, exp2(scale * (score - maximum)). While no weight in the warp would
  // pass 2^slack the maximum stays as it is, which saves rescaling the output.
  template <int kColumns>
  FOVEATE_INLINE void update(Accumulator<kColumns>& scores, float scale, float slack) {
    float top[kThreadRows] = {maximum[0], maximum[1]};
    scores.for_each([&](float score, int row, int) { top[row] = fmaxf(top[row], score); });
    grew = __any_sync(kAllLanes, fmaxf(top[0] - maximum[0], top[1] - maximum[1]) * scale > slack);
    if (grew) raise_maximum(top, scale);

    float offset[kThreadRows] = {-maximum[0] * scale, -maximum[1] * scale};
    if (far_from_zero) {
      scores.for_each([&](float& score, int row, int) { score -= maximum[row]; });
      offset[0] = offset[1] = 0;
    }
    scores.for_each([&](float& score, int row, int) {
      score = approximate(op::Exp2{}, fmaf(score, scale, offset[row]));
      sum[row] += score;
    });
    // The compiler must not sink this work below the wait for the matmul that it hides behind.
    asm volatile("" : "+f"(sum[0]), "+f"(sum[1])::"memory");
  }

 private:
  FOVEATE_INLINE void raise_maximum(float (&top)[kThreadRows], float scale) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      top[row] = max_lanes<kQuad>(top[row]);
      rescale[row] = approximate(op::Exp2{}, (maximum[row] - top[row]) * scale);
      sum[row] *= rescale[row];
      maximum[row] = top[row];
    }
    // Out here, the rounding of `maximum * scale` would show in the weights.
    far_from_zero = __any_sync(kAllLanes, fmaxf(fabsf(top[0]), fabsf(top[1])) * scale > 512.F);
  }
};

}  // namespace foveate
