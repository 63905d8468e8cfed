// Whole-tile matmuls for one warpgroup. They run until `await_matmul`, in the order they started.
#pragma once

#include "kernels/tile/shared_tile.cuh"

namespace foveate {

template <class Element, int kDepth, bool kTransposeB, bool kTransposeA = false, int kColumns,
          class A, class B>
FOVEATE_INLINE void start_matmul(Accumulator<kColumns>& d, const A& a, B b, bool accumulate) {
  d.pin();
  wgmma_fence();
  FOVEATE_UNROLL for (int step = 0; step < kDepth / 16; ++step) {
    wgmma<Element, kTransposeB, kTransposeA>(d.values, a.step(step), b.step(step),
                                             accumulate || step > 0);
  }
  wgmma_commit();
}

// A left operand's last columns, if any, that are in registers.
struct NoColumns {
  static constexpr int kSteps = 0;
};
template <class Element, int kColumns>
using HeldColumns = Choose<kColumns == 0, NoColumns, RegisterTile<Element, kColumns>>;

// d = a b^T
template <class Element, int kColumns, int kDepth, class A, class Held = NoColumns>
FOVEATE_INLINE void start_times_transposed(Accumulator<kColumns>& d, const A& a,
                                           const SharedTile<Element, kColumns, kDepth>& b,
                                           const Held& held = {}) {
  constexpr int kFirstHeld = kDepth / 16 - Held::kSteps;
  const auto right = b.by_columns();
  d.pin();
  wgmma_fence();
  FOVEATE_UNROLL for (int step = 0; step < kDepth / 16; ++step) {
    if (step < kFirstHeld) {
      wgmma<Element, false, false>(d.values, a.step(step), right.step(step), step > 0);
    } else if constexpr (Held::kSteps > 0) {
      wgmma<Element, false, false>(d.values, held.step(step - kFirstHeld), right.step(step),
                                   step > 0);
    }
  }
  wgmma_commit();
}

// d = a b, or d += a b
template <class Element, int kColumns, int kDepth>
FOVEATE_INLINE void start_times(Accumulator<kColumns>& d, const RegisterTile<Element, kDepth>& a,
                                const SharedTile<Element, kDepth, kColumns>& b, bool accumulate) {
  start_matmul<Element, kDepth, true>(d, a, b.by_rows(), accumulate);
}

template <int kLaterMatmuls, int kColumns>
FOVEATE_INLINE void await_matmul(Accumulator<kColumns>& d) {
  wgmma_wait<kLaterMatmuls>();
  d.pin();
}

}  // namespace foveate
