// The hardware's fast functions, for score arithmetic whose rounding decides nothing.
#pragma once

#include "kernels/expr/ops.h"

namespace foveate::op {

#define FOVEATE_FROM_HARDWARE(Name, instruction)    \
  FOVEATE_INLINE float approximate(Name, float x) { \
    asm(instruction " %0, %0;" : "+f"(x));          \
    return x;                                       \
  }
FOVEATE_FROM_HARDWARE(Exp2, "ex2.approx.ftz.f32")
FOVEATE_FROM_HARDWARE(Log2, "lg2.approx.f32")
FOVEATE_FROM_HARDWARE(Tanh, "tanh.approx.f32")
FOVEATE_FROM_HARDWARE(Sqrt, "sqrt.approx.f32")
#undef FOVEATE_FROM_HARDWARE

FOVEATE_INLINE float approximate(Multiply, float a, float b) { return a * b; }
FOVEATE_INLINE float approximate(Exp, float x) { return approximate(Exp2{}, x * kLog2E); }
FOVEATE_INLINE float approximate(Log, float x) { return approximate(Log2{}, x) * kLn2; }
FOVEATE_INLINE float approximate(Log10, float x) { return approximate(Log2{}, x) * 0.30103001F; }

FOVEATE_INLINE float approximate(Divide, float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FOVEATE_INLINE float approximate(Sigmoid, float x) {
  return __fdividef(1.F, 1.F + approximate(Exp{}, -x));
}

// The hardware's sine is accurate near zero only, and positions make large angles.
FOVEATE_INLINE float within_one_turn(float angle) {
  const float turns = rintf(angle * 0.15915494F);
  return fmaf(turns, 1.7484555e-7F, fmaf(turns, -6.2831855F, angle));
}
FOVEATE_INLINE float approximate(Sin, float x) { return __sinf(within_one_turn(x)); }
FOVEATE_INLINE float approximate(Cos, float x) { return __cosf(within_one_turn(x)); }

template <class Op, class... Operands>
FOVEATE_INLINE auto approximate(Op op, Operands... operands) {
  return apply(op, operands...);
}

}  // namespace foveate::op
