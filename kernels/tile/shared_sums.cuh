#pragma once

#include "kernels/expr/exact_sum.h"
#include "kernels/hw/memory.cuh"

namespace foveate {

template <bool kExact>
FOVEATE_INLINE void add_to(const SharedSums& sums, i64 entry, float amount) {
  if (kExact && ExactSum::holds(amount)) {
    sums.exact[entry].add(amount, [](i64& limb, i64 part) {
      if (part != 0) add_to(&limb, part);
    });
  } else if (amount != 0) {
    add_to(sums.values + entry, amount);
  }
}

}  // namespace foveate
