// Adds a thread's shares to the gradients of captured tensors.
#pragma once

#include "kernels/expr/functor.cuh"
#include "kernels/params/backward.h"
#include "kernels/tile/register_tile.cuh"

namespace foveate {

// Shares for the same entry as the one before are summed here first. So a scalar, or a value for
// each head or row, costs one atomic addition per task.
template <int kReads, bool kExact>
struct CapturedShares {
  CapturedShare pending[kThreadRows][kReads + 1];

  FOVEATE_INLINE void clear() {
    for_each([](CapturedShare& share) { share = {0, 0}; });
  }

  FOVEATE_INLINE void add(const CapturedGradients& to, int row, float d_score,
                          const Derived<kReads>& derived) {
    FOVEATE_UNROLL for (int read = 0; read < kReads; ++read) {
      CapturedShare& share = pending[row][read];
      if (share.offset != derived.reads[read].offset) send(to, share);
      share.offset = derived.reads[read].offset;
      share.amount += d_score == 0 ? 0 : d_score * derived.reads[read].amount;
    }
  }

  FOVEATE_INLINE void flush(const CapturedGradients& to) {
    for_each([&](CapturedShare& share) { send(to, share); });
  }

 private:
  template <class Visit>
  FOVEATE_INLINE void for_each(Visit visit) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      FOVEATE_UNROLL for (int read = 0; read < kReads; ++read) visit(pending[row][read]);
    }
  }

  FOVEATE_INLINE static void send(const CapturedGradients& to, CapturedShare& share) {
    if (kExact && ExactSum::holds(share.amount)) {
      to.sums[share.offset].add(share.amount, [](i64& limb, i64 amount) {
        if (amount != 0) asm volatile("red.global.add.u64 [%0], %1;" ::"l"(&limb), "l"(amount));
      });
    } else if (share.amount != 0) {
      asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to.values + share.offset),
                   "f"(share.amount));
    }
    share.amount = 0;
  }
};

}  // namespace foveate
