// What each operation of a user's function computes, with eager PyTorch's results. The CPU
// interpreter, the GPU's generated code and the bounds pass all use these definitions.
#pragma once

#include "kernels/expr/element.h"

#ifdef __CUDACC_RTC__
#define FOVEATE_LIBM(name, T, ...) ::name(__VA_ARGS__)
#else
#define FOVEATE_LIBM(name, T, ...)                                          \
  [&]() __attribute__((always_inline)) {                                    \
    if constexpr (kSame<T, float>) return __builtin_##name##f(__VA_ARGS__); \
    if constexpr (!kSame<T, float>) return __builtin_##name(__VA_ARGS__);   \
  }()
#endif

namespace foveate::op {

// Integers wrap, so their arithmetic is unsigned.
template <class T>
using Wrapping = Choose<Real<T>, T, Choose<sizeof(T) == 8, u64, u32>>;

#define FOVEATE_UNARY(Name) \
  struct Name {};           \
  template <class T>        \
  FOVEATE_INLINE T apply(Name, T a)
#define FOVEATE_BINARY(Name, Result) \
  struct Name {};                    \
  template <class T>                 \
  FOVEATE_INLINE Result apply(Name, T a, T b)
#define FOVEATE_FROM_LIBM(Name, name) \
  FOVEATE_UNARY(Name) { return FOVEATE_LIBM(name, T, a); }

FOVEATE_FROM_LIBM(Floor, floor)
FOVEATE_FROM_LIBM(Ceil, ceil)
FOVEATE_FROM_LIBM(Round, rint)
FOVEATE_FROM_LIBM(Trunc, trunc)
FOVEATE_FROM_LIBM(Exp, exp)
FOVEATE_FROM_LIBM(Exp2, exp2)
FOVEATE_FROM_LIBM(Expm1, expm1)
FOVEATE_FROM_LIBM(Log, log)
FOVEATE_FROM_LIBM(Log2, log2)
FOVEATE_FROM_LIBM(Log10, log10)
FOVEATE_FROM_LIBM(Log1p, log1p)
FOVEATE_FROM_LIBM(Sqrt, sqrt)
FOVEATE_FROM_LIBM(Sin, sin)
FOVEATE_FROM_LIBM(Cos, cos)
FOVEATE_FROM_LIBM(Tan, tan)
FOVEATE_FROM_LIBM(Asin, asin)
FOVEATE_FROM_LIBM(Acos, acos)
FOVEATE_FROM_LIBM(Atan, atan)
FOVEATE_FROM_LIBM(Sinh, sinh)
FOVEATE_FROM_LIBM(Cosh, cosh)
FOVEATE_FROM_LIBM(Tanh, tanh)
FOVEATE_FROM_LIBM(Asinh, asinh)
FOVEATE_FROM_LIBM(Acosh, acosh)
FOVEATE_FROM_LIBM(Atanh, atanh)
FOVEATE_FROM_LIBM(Erf, erf)
FOVEATE_FROM_LIBM(Erfc, erfc)

FOVEATE_UNARY(Sigmoid) { return 1 / (1 + apply(Exp{}, -a)); }
FOVEATE_UNARY(Negate) { return static_cast<T>(-static_cast<Wrapping<T>>(a)); }
FOVEATE_UNARY(Detach) { return a; }
FOVEATE_UNARY(Not) { return ~a; }

FOVEATE_UNARY(Abs) {
  if constexpr (Real<T>) {
    return FOVEATE_LIBM(fabs, T, a);
  } else {
    return a < 0 ? apply(Negate{}, a) : a;
  }
}

FOVEATE_BINARY(Add, T) { return static_cast<T>(Wrapping<T>(a) + Wrapping<T>(b)); }
FOVEATE_BINARY(Subtract, T) { return static_cast<T>(Wrapping<T>(a) - Wrapping<T>(b)); }
FOVEATE_BINARY(Divide, T) { return a / b; }
FOVEATE_BINARY(Atan2, T) { return FOVEATE_LIBM(atan2, T, a, b); }
FOVEATE_BINARY(Minimum, T) { return a < b || a != a ? a : b; }
FOVEATE_BINARY(Maximum, T) { return a > b || a != a ? a : b; }
FOVEATE_BINARY(Less, bool) { return a < b; }
FOVEATE_BINARY(LessEqual, bool) { return a <= b; }
FOVEATE_BINARY(Equal, bool) { return a == b; }
FOVEATE_BINARY(NotEqual, bool) { return a != b; }
FOVEATE_BINARY(And, T) { return a & b; }
FOVEATE_BINARY(Or, T) { return a | b; }
FOVEATE_BINARY(Xor, T) { return a ^ b; }

FOVEATE_BINARY(Multiply, T) {
#ifdef __CUDACC_RTC__
  // A product fused into a sum rounds differently, which could flip a comparison.
  if constexpr (kSame<T, float>) return __fmul_rn(a, b);
  if constexpr (kSame<T, double>) return __dmul_rn(a, b);
#endif
  return static_cast<T>(Wrapping<T>(a) * Wrapping<T>(b));
}

FOVEATE_BINARY(ShiftLeft, T) {
  return Wrapping<T>(b) < 8 * sizeof(T) ? static_cast<T>(Wrapping<T>(a) << b) : 0;
}
FOVEATE_BINARY(ShiftRight, T) { return a >> lesser<Wrapping<T>>(b, 8 * sizeof(T) - 1); }

// An integer divided by a zero from a tensor gives 0: padding lanes must not trap.
FOVEATE_BINARY(TruncDivide, T) {
  if constexpr (Real<T>) {
    return apply(Trunc{}, a / b);
  } else {
    return b == 0 ? 0 : (b == -1 ? apply(Negate{}, a) : a / b);
  }
}

FOVEATE_BINARY(TruncModulo, T) {
  if constexpr (Real<T>) {
    return FOVEATE_LIBM(fmod, T, a, b);
  } else {
    return b == 0 || b == -1 ? 0 : a % b;
  }
}

template <class T>
FOVEATE_INLINE bool opposes(T remainder, T divisor) {
  return remainder != 0 && (remainder < 0) != (divisor < 0);
}

FOVEATE_BINARY(FloorDivide, T) {
  if constexpr (Real<T>) {
    if (b == 0) return a / b;
    // Taking the remainder off first keeps 1 // 0.1 from rounding up to 10.
    const T remainder = apply(TruncModulo{}, a, b);
    const T quotient = apply(Round{}, (a - remainder) / b) - (opposes(remainder, b) ? 1 : 0);
    return quotient == 0 ? a / b * 0 : quotient;  // A zero has the true quotient's sign.
  } else {
#ifdef __CUDACC_RTC__
    if (b > 0 && (b & (b - 1)) == 0) return a >> (__ffsll(b) - 1);
#else
    if constexpr (kSame<T, int>) {  // Exact, and unlike integer division it vectorises.
      const double quotient = apply(Floor{}, static_cast<double>(a) / (b == 0 ? 1 : b));
      return b == 0 ? 0 : static_cast<int>(quotient < 0x1p31 ? quotient : -0x1p31);
    }
#endif
    return apply(TruncDivide{}, a, b) - (opposes(apply(TruncModulo{}, a, b), b) ? 1 : 0);
  }
}

FOVEATE_BINARY(Modulo, T) {
  if constexpr (Real<T>) {
    const T remainder = apply(TruncModulo{}, a, b);
    return opposes(remainder, b) ? remainder + b : remainder;
  } else {
    return b == 0 ? 0 : apply(Subtract{}, a, apply(Multiply{}, apply(FloorDivide{}, a, b), b));
  }
}

FOVEATE_BINARY(Power, T) {
  if constexpr (Real<T>) {
    return FOVEATE_LIBM(pow, T, a, b);
  } else {
    if (b < 0 && a != 1 && a != -1) return 0;
    T result = 1;
    for (Wrapping<T> left = b; left != 0; left >>= 1, a = apply(Multiply{}, a, a)) {
      if ((left & 1) != 0) result = apply(Multiply{}, result, a);
    }
    return result;
  }
}

// Index `a` on an axis of size `b`: negative ones wrap, and any other stray stays inside.
FOVEATE_BINARY(Position, T) {
  return static_cast<T>(lesser<Wrapping<T>>(a < 0 ? a + b : a, b - 1));
}

struct Select {};
template <class T>
FOVEATE_INLINE T apply(Select, bool condition, T a, T b) {
  return condition ? a : b;
}

template <class Stored>
struct Cast {};
template <class Stored, class T>
FOVEATE_INLINE Held<Stored> apply(Cast<Stored>, T a) {
  return convert<Stored>(a);
}

#undef FOVEATE_UNARY
#undef FOVEATE_BINARY
#undef FOVEATE_FROM_LIBM

}  // namespace foveate::op

#undef FOVEATE_LIBM
