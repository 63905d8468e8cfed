// The online softmax of a thread's two rows.
#pragma once

#include "kernels/expr/approximate.cuh"
#include "kernels/tile/register_tile.cuh"

namespace foveate {

struct OnlineSoftmax {
  // Out here, the rounding of `maximum * scale` would show in the weights.
  static constexpr float kFar = 512;

  float maximum[kThreadRows];  // Of the tiles that were searched.
  float sum[kThreadRows];      // Of this thread's columns.
  float rescale[kThreadRows];  // What earlier output must be multiplied by, if `searched`.
  bool searched;
  bool far_from_zero;

  FOVEATE_INLINE void reset() {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      maximum[row] = kLowestFloat;
      sum[row] = 0;
    }
    far_from_zero = true;
  }

  // Makes the weights, exp2(scale * (score - maximum)). Any maximum will do that keeps them in
  // range, so after a row's first tile it is searched for only if their sum shows it to be too low.
  // A weight for which `drop(row, slot)` holds counts in the sum alone.
  template <class Element, int kColumns, class Drop>
  FOVEATE_INLINE void update(Accumulator<kColumns>& scores,
                             RegisterTile<Element, kColumns>& weights, float scale,
                             bool always_search, Drop drop) {
    float added[kThreadRows];
    for (searched = always_search || far_from_zero;; searched = true) {
      if (searched) raise_maximum(scores, scale);
      weigh(scores, weights, scale, added, drop);
      if (searched || __all_sync(kAllLanes, in_range<Element>(added))) break;
    }
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) sum[row] += added[row];
  }

  // The parts of `update`, for a warp that takes several strips through it at once.
  template <class Element>
  FOVEATE_INLINE static bool in_range(const float (&added)[kThreadRows]) {
    return added[0] + added[1] < (kSame<Element, Half> ? 0x1p15F : 0x1p30F);
  }

  template <int kColumns>
  FOVEATE_INLINE void raise_maximum(Accumulator<kColumns>& scores, float scale) {
    float top[kThreadRows] = {maximum[0], maximum[1]};
    scores.for_each([&](float score, int row, int) { top[row] = fmaxf(top[row], score); });
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      top[row] = max_lanes<kQuad>(top[row]);
      move_maximum(row, top[row], scale);
    }
    far_from_zero = __any_sync(kAllLanes, fmaxf(fabsf(top[0]), fabsf(top[1])) * scale > kFar);
    if (far_from_zero) scores.for_each([&](float& score, int row, int) { score -= top[row]; });
  }

  FOVEATE_INLINE void move_maximum(int row, float to, float scale) {
    rescale[row] = approximate(op::Exp2{}, (maximum[row] - to) * scale);
    sum[row] *= rescale[row];
    maximum[row] = to;
  }

  template <class Element, int kColumns, class Drop>
  FOVEATE_INLINE void weigh(Accumulator<kColumns>& scores, RegisterTile<Element, kColumns>& weights,
                            float scale, float (&added)[kThreadRows], Drop drop) const {
    Accumulator<kColumns> powers;
    powers.for_each([&](float& power, int row, int slot) {
      power = power_of(scores.at(row, slot), row, scale);
      added[row] = slot == 0 ? power : added[row] + power;
      if (drop(row, slot)) power = 0;
    });
    weights.round_from(powers);
  }

  FOVEATE_INLINE float power_of(float score, int row, float scale) const {
    const float offset = far_from_zero ? 0 : -maximum[row] * scale;
    return approximate(op::Exp2{}, fmaf(score, scale, offset));
  }
};

}  // namespace foveate
