// Whole-tile matmuls for one warpgroup. They run until `await_matmul`, in the order they started.
#pragma once

#include "kernels/hw/sm90_wgmma_bytes.cuh"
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

// Two operands of this depth, end to end along the axis that is summed over.
template <int kDepth, class Operand>
struct Joined {
  const Operand &first, &second;

  FOVEATE_INLINE decltype(auto) step(int index) const {
    return index < kDepth / 16 ? first.step(index) : second.step(index - kDepth / 16);
  }
};
template <int kDepth, class Operand>
FOVEATE_INLINE Joined<kDepth, Operand> joined(const Operand& first, const Operand& second) {
  return {first, second};
}

// A left operand's last columns, if any, that are in registers.
struct NoColumns {
  static constexpr int kSteps = 0;
};
template <class Element, int kColumns>
using HeldColumns = Choose<kColumns == 0, NoColumns, RegisterTile<Element, kColumns>>;

// d = a b^T
template <class Element, int kColumns, class Sum, int kDepth, class A, class Held = NoColumns>
FOVEATE_INLINE void start_times_transposed(Accumulator<kColumns, Sum>& d, const A& a,
                                           const SharedTile<Element, kColumns, kDepth>& b,
                                           const Held& held = {}, bool accumulate = false) {
  constexpr int kFirstHeld = kDepth / 16 - Held::kSteps;
  const auto right = b.by_columns();
  d.pin();
  wgmma_fence();
  FOVEATE_UNROLL for (int step = 0; step < kDepth / 16; ++step) {
    if (step < kFirstHeld) {
      wgmma<Element, false, false>(d.values, a.step(step), right.step(step),
                                   accumulate || step > 0);
    } else if constexpr (Held::kSteps > 0) {
      wgmma<Element, false, false>(d.values, held.step(step - kFirstHeld), right.step(step),
                                   accumulate || step > 0);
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

// These two count as one matmul each: d = a b^T + c e^T,
template <class Element, int kColumns, int kDepth, class A>
FOVEATE_INLINE void start_sum_of_two_transposed(Accumulator<kColumns>& d, const A& a,
                                                const SharedTile<Element, kColumns, kDepth>& b,
                                                const A& c,
                                                const SharedTile<Element, kColumns, kDepth>& e) {
  start_matmul<Element, 2 * kDepth, false>(d, joined<kDepth>(a, c),
                                           joined<kDepth>(b.by_columns(), e.by_columns()), false);
}

// and d = a b + c e, or d += that.
template <class Element, int kColumns, int kDepth>
FOVEATE_INLINE void start_sum_of_two(Accumulator<kColumns>& d,
                                     const RegisterTile<Element, kDepth>& a,
                                     const SharedTile<Element, kDepth, kColumns>& b,
                                     const RegisterTile<Element, kDepth>& c,
                                     const SharedTile<Element, kDepth, kColumns>& e,
                                     bool accumulate) {
  start_matmul<Element, 2 * kDepth, true>(d, joined<kDepth>(a, c),
                                          joined<kDepth>(b.by_rows(), e.by_rows()), accumulate);
}

template <int kLaterMatmuls, int kColumns, class Sum>
FOVEATE_INLINE void await_matmul(Accumulator<kColumns, Sum>& d) {
  wgmma_wait<kLaterMatmuls>();
  d.pin();
}

}  // namespace foveate
