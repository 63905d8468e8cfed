// The widest vector that the current build has, and fast functions on it, good to a few ulp.
#pragma once

#include "kernels/expr/ops.h"

namespace foveate::cpu {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kVectorRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kVectorRegisters = 16;
#else
constexpr int kLanes = 4, kVectorRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes), may_alias));
using Ints = int __attribute__((vector_size(4 * kLanes), may_alias));

FOVEATE_INLINE Floats splat(float x) { return x - Floats{}; }

FOVEATE_INLINE float sum_of_lanes(Floats x) {
  using Four = float __attribute__((vector_size(16)));
  Four sum{};
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 4) sum += Four{x[i], x[i + 1], x[i + 2], x[i + 3]};
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// 2^x for x in [-0.5, 0.5]: a minimax polynomial.
FOVEATE_INLINE Floats exp2_of_fraction(Floats x) {
  return 1 +
         x * (0.693146978F +
              x * (0.240222421F + x * (0.0555073375F + x * (0.00967151286F + x * 0.00132647271F))));
}

// Adding this leaves a small float's nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23F;

FOVEATE_INLINE Floats power_of_two(Ints exponent) {
  return bit_cast<Floats>((exponent + 127) << 23);
}

// For x <= 0. Tiny results become 0, since subnormal weights would slow the matmul many times over.
FOVEATE_INLINE Floats exp2_of_negative(Floats x) {
  const Floats shifted = x + kRounder;
  const Floats result =
      exp2_of_fraction(x - (shifted - kRounder)) * power_of_two(bit_cast<Ints>(shifted));
  return x < -100 ? Floats{} : result;
}

// e^x or 2^x, from the integer nearest to the base-2 exponent and `fraction(x, that integer)`.
template <class Fraction>
FOVEATE_INLINE Floats exponential(Floats x, float to_base_two, Fraction fraction) {
  const float limit = 160 / to_base_two;
  x = x < -limit ? splat(-limit) : (x > limit ? splat(limit) : x);
  const Floats shifted = x * to_base_two + kRounder;
  const Ints whole = bit_cast<Ints>(shifted) - bit_cast<int>(kRounder);
  // In two steps, to reach both infinity and the subnormals.
  return exp2_of_fraction(fraction(x, shifted - kRounder)) * power_of_two(whole >> 1) *
         power_of_two(whole - (whole >> 1));
}

FOVEATE_INLINE Floats approximate(op::Exp2, Floats x) {
  return exponential(
      x, 1, [](Floats y, Floats whole) __attribute__((always_inline)) { return y - whole; });
}

FOVEATE_INLINE Floats approximate(op::Exp, Floats x) {
  // ln 2 in two parts, of which the first multiplies exactly.
  return exponential(x, kLog2E, [](Floats y, Floats whole) __attribute__((always_inline)) {
    return (y - whole * 0.693359375F + whole * 2.12194440e-4F) * kLog2E;
  });
}

FOVEATE_INLINE Floats approximate(op::Sigmoid, Floats x) {
  return 1 / (1 + approximate(op::Exp{}, -x));
}

FOVEATE_INLINE Floats approximate(op::Tanh, Floats x) {
  const Floats square = x * x;
  const Floats series =
      -1.F / 3 +
      square *
          (2.F / 15 + square * (-17.F / 315 + square * (62.F / 2835 - square * (1382.F / 155925))));
  const Floats decay = exp2_of_negative((x < 0 ? x : -x) * (2 * kLog2E));
  const Floats magnitude = (1 - decay) / (1 + decay);
  return square < 0.16F ? x + x * square * series : (x < 0 ? -magnitude : magnitude);
}

}  // namespace foveate::cpu
