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

// d = a b^T
template <class Element, int kColumns, int kDepth, class A>
FOVEATE_INLINE void start_times_transposed(Accumulator<kColumns>& d, const A& a,
                                           const SharedTile<Element, kColumns, kDepth>& b) {
  start_matmul<Element, kDepth, false>(d, a, b.by_columns(), false);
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
