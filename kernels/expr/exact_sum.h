// A sum of floats in fixed point. Integer additions commute, so their order changes no bit.
#pragma once

#include "kernels/base.h"

namespace foveate {

struct ExactSum {
  // Each counts 32 bits, from 2^-80 up, and has room for the carries of 2^31 additions.
  i64 limbs[4];

  // Anything else, NaN and infinity too, must be added to the float result instead.
  FOVEATE_INLINE static bool holds(float value) { return value > -0x1p39F && value < 0x1p39F; }

  // `add_to(limb, amount)` does the additions, which may have to be atomic.
  template <class AddTo>
  FOVEATE_INLINE void add(float value, AddTo add_to) {
    const u32 bits = bit_cast<u32>(value);
    const int shift = static_cast<int>(bits >> 23 & 0xff) - 150 + 80;
    if (shift <= -24) return;
    const i64 mantissa = (bits & 0x7fffff) | 0x800000;
    const i64 magnitude = shift < 0 ? mantissa >> -shift : mantissa << shift % 32;
    const i64 amount = value < 0 ? -magnitude : magnitude;
    add_to(limbs[greater(shift, 0) / 32], amount & 0xffffffff);
    add_to(limbs[greater(shift, 0) / 32 + 1], amount >> 32);
  }

  FOVEATE_INLINE float total() const {
    // With the carries passed up first, no limb's rounding hides another's cancellation.
    i64 digits[4], carry = 0;
    for (int i = 0; i < 4; ++i) {
      const i64 limb = limbs[i] + carry;
      digits[i] = i < 3 ? static_cast<int>(limb) : limb;
      carry = (limb - digits[i]) >> 32;
    }
    double sum = 0;
    for (int i = 3; i >= 0; --i) sum = sum * 0x1p32 + static_cast<double>(digits[i]);
    return static_cast<float>(sum * 0x1p-80);
  }
};

// Entries that many threads add to. With `exact`, they go there first, and `values` later.
struct SharedSums {
  float* values;
  ExactSum* exact;
  i64 count;
};

}  // namespace foveate
