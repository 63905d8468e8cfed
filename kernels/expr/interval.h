// Interval arithmetic: `bound(op, ...)` contains `apply(op, ...)` for all operands in its
// intervals. Float bounds are computed in the operation's own precision, and rounding is monotonic,
// so they need no padding.
#pragma once

#include "kernels/expr/ops.h"

namespace foveate {

template <class T>
struct Interval {
  T low, high;

  FOVEATE_INLINE static Interval any() {
    if constexpr (Real<T>) {
      return {-infinity(), infinity()};
    } else if constexpr (kSame<T, bool>) {
      return {false, true};
    } else {
      constexpr T kLargest = static_cast<T>(~op::Wrapping<T>{0} >> 1);
      return {-kLargest - 1, kLargest};
    }
  }
  FOVEATE_INLINE static Interval of(T x) { return x != x ? any() : Interval{x, x}; }

  FOVEATE_INLINE bool point() const { return low == high; }
  FOVEATE_INLINE bool finite() const {
    if constexpr (Real<T>) return low > -infinity() && high < infinity();
    return true;
  }
  // A range with an infinite end may also hold NaN.
  FOVEATE_INLINE bool ordered() const { return finite() || point(); }
  FOVEATE_INLINE bool holds(T x) const { return low <= x && x <= high; }
};

template <class T>
FOVEATE_INLINE Interval<T> hull(Interval<T> a, Interval<T> b) {
  return {lesser(a.low, b.low), greater(a.high, b.high)};
}

// Every value that a tensor of this format can store.
template <class Stored>
FOVEATE_INLINE Interval<Held<Stored>> storable() {
  if constexpr (kSame<Stored, i8>) return {-128, 127};
  if constexpr (kSame<Stored, u8>) return {0, 255};
  if constexpr (kSame<Stored, i16>) return {-32768, 32767};
  if constexpr (kSame<Stored, u16>) return {0, 65535};
  return Interval<Held<Stored>>::any();
}

// The values in a box of a captured tensor. A box too large to be worth reading holds anything.
template <class Stored, class Index>
FOVEATE_INLINE Interval<Held<Stored>> bound_box(const Stored* data, const i64* strides,
                                                const Interval<Index>* box, int rank) {
  constexpr int kMostEntries = 256;
  int entries = 1;
  for (int axis = 0; axis < rank; ++axis) {
    entries *= static_cast<int>(lesser<i64>(box[axis].high - box[axis].low, kMostEntries)) + 1;
    if (entries > kMostEntries) return storable<Stored>();
  }
  for (int axis = 0; axis < rank; ++axis) data += box[axis].low * strides[axis];
  auto result = Interval<Held<Stored>>::of(load_element(data));
  for (int entry = 1; entry < entries; ++entry) {
    i64 offset = 0;
    for (int axis = 0, rest = entry; axis < rank; ++axis) {
      const int extent = static_cast<int>(box[axis].high - box[axis].low) + 1;
      offset += rest % extent * strides[axis];
      rest /= extent;
    }
    result = hull(result, Interval<Held<Stored>>::of(load_element(data + offset)));
  }
  return result;
}

namespace op {

template <class T, class... Options>
concept OneOf = (kSame<T, Options> || ...);

// Wide enough for any sum or product of two T.
template <class T>
using Wider = Choose<Real<T>, T, Choose<sizeof(T) == 8, __int128, i64>>;

template <class T>
FOVEATE_INLINE Interval<T> unless_it_wraps(Wider<T> low, Wider<T> high) {
  const auto all = Interval<T>::any();
  return low >= all.low && high <= all.high ? Interval<T>{T(low), T(high)} : all;
}

// All that is known of an operation without a rule. A float zero has two signs, so is no point.
template <class Op, class T, class... Rest>
FOVEATE_INLINE auto at_points(Op op, Interval<T> a, Rest... rest) {
  using Result = Interval<decltype(apply(op, a.low, rest.low...))>;
  const bool zero = Real<T> && (a.holds(0) || ... || rest.holds(0));
  return (a.point() && ... && rest.point()) && !zero ? Result::of(apply(op, a.low, rest.low...))
                                                     : Result::any();
}

// For an operation that is monotonic in each operand.
template <class T, class Function>
FOVEATE_INLINE Interval<T> at_corners(Interval<T> a, Interval<T> b, Function f) {
  if (!a.finite() || !b.finite()) return Interval<T>::any();
  const Wider<T> w = f(a.low, b.low), x = f(a.low, b.high);
  const Wider<T> y = f(a.high, b.low), z = f(a.high, b.high);
  return unless_it_wraps<T>(lesser(lesser(w, x), lesser(y, z)),
                            greater(greater(w, x), greater(y, z)));
}

template <class Op, class T>
FOVEATE_INLINE Interval<T> bound(Op op, Interval<T> a) {
  if (!a.finite()) return at_points(op, a);
  if constexpr (OneOf<Op, Floor, Ceil, Round, Trunc, Detach>) {
    return {apply(op, a.low), apply(op, a.high)};
  } else if constexpr (kSame<Op, Sqrt>) {
    return a.low >= 0 ? Interval<T>{apply(op, a.low), apply(op, a.high)} : Interval<T>::any();
  } else if constexpr (kSame<Op, Not>) {
    return {~a.high, ~a.low};
  } else if constexpr (OneOf<Op, Negate, Abs>) {
    const Wider<T> low = a.low, high = a.high;
    if (kSame<Op, Negate> || high < 0) return unless_it_wraps<T>(-high, -low);
    return low >= 0 ? a : unless_it_wraps<T>(0, greater(-low, high));
  } else {
    return at_points(op, a);
  }
}

template <class Op, class T>
FOVEATE_INLINE Interval<bool> bound_comparison(Interval<T> a, Interval<T> b) {
  if (!a.ordered() || !b.ordered()) return Interval<bool>::any();
  if constexpr (OneOf<Op, Less, LessEqual>) {
    return {apply(Op{}, a.high, b.low), apply(Op{}, a.low, b.high)};
  } else {
    const bool may_equal = a.low <= b.high && b.low <= a.high;
    const bool must_equal = may_equal && a.point() && b.point();
    return kSame<Op, Equal> ? Interval<bool>{must_equal, may_equal}
                            : Interval<bool>{!may_equal, !must_equal};
  }
}

template <class Op, class T>
FOVEATE_INLINE Interval<T> bound_bitwise(Interval<T> a, Interval<T> b) {
  if constexpr (kSame<T, bool>) {
    if constexpr (kSame<Op, Xor>) return at_points(Op{}, a, b);
    return {apply(Op{}, a.low, b.low), apply(Op{}, a.high, b.high)};
  } else {
    if (a.point() && b.point()) return at_points(Op{}, a, b);
    if (kSame<Op, And> && (a.low >= 0 || b.low >= 0)) {
      return {0, a.low < 0 ? b.high : (b.low < 0 ? a.high : lesser(a.high, b.high))};
    }
    T ones = greater(greater(a.high, b.high), greater(~a.low, ~b.low));
    for (u32 shift = 1; shift < 8 * sizeof(T); shift *= 2) ones |= ones >> shift;
    if (a.low < 0 || b.low < 0) return {~ones, ones};
    return {kSame<Op, Or> ? greater(a.low, b.low) : 0, ones};
  }
}

template <class Op, class T>
FOVEATE_INLINE Interval<T> bound_division(Op op, Interval<T> a, Interval<T> b) {
  const auto all = Interval<T>::any();
  if (b.holds(0) || (a.low == all.low && b.holds(-1))) return all;
  if constexpr (OneOf<Op, Modulo, TruncModulo>) {
    using Quotient = Choose<kSame<Op, Modulo>, FloorDivide, TruncDivide>;
    if (b.point() && apply(Quotient{}, a.low, b.low) == apply(Quotient{}, a.high, b.low)) {
      return {apply(op, a.low, b.low), apply(op, a.high, b.low)};
    }
    const T most = b.low > 0 ? b.high - 1 : ~b.low;
    if constexpr (kSame<Op, Modulo>) return {b.low > 0 ? 0 : -most, b.low > 0 ? most : 0};
    return {a.low < 0 ? -most : 0, a.high > 0 ? most : 0};
  } else {
    return at_corners(a, b, [op](T x, T y) { return apply(op, x, y); });
  }
}

template <class Op, class T>
FOVEATE_INLINE auto bound(Op op, Interval<T> a, Interval<T> b) {
  using W = Wider<T>;
  if constexpr (OneOf<Op, Less, LessEqual, Equal, NotEqual>) {
    return bound_comparison<Op>(a, b);
  } else if constexpr (OneOf<Op, And, Or, Xor>) {
    return bound_bitwise<Op>(a, b);
  } else if constexpr (OneOf<Op, Add, Subtract>) {
    if (!a.finite() || !b.finite()) return at_points(op, a, b);
    return kSame<Op, Add> ? unless_it_wraps<T>(W(a.low) + b.low, W(a.high) + b.high)
                          : unless_it_wraps<T>(W(a.low) - b.high, W(a.high) - b.low);
  } else if constexpr (kSame<Op, Multiply>) {
    return at_corners(a, b, [](T x, T y) {
      if constexpr (Real<T>) return apply(Multiply{}, x, y);
      if constexpr (!Real<T>) return W(x) * y;
    });
  } else if constexpr (OneOf<Op, Minimum, Maximum>) {
    if (!a.ordered() || !b.ordered()) return Interval<T>::any();
    return Interval<T>{apply(op, a.low, b.low), apply(op, a.high, b.high)};
  } else if constexpr (kSame<Op, Divide> ||
                       (!Real<T> && OneOf<Op, FloorDivide, TruncDivide, Modulo, TruncModulo>)) {
    return bound_division(op, a, b);
  } else if constexpr (OneOf<Op, ShiftLeft, ShiftRight>) {
    if (b.low < 0 || b.high >= T(8 * sizeof(T))) return at_points(op, a, b);
    return at_corners(a, b, [](T x, T y) { return kSame<Op, ShiftLeft> ? W(x) << y : W(x) >> y; });
  } else if constexpr (kSame<Op, Position>) {
    const bool inside = b.point() && (a.low >= 0 ? a.high < b.low : a.high < 0 && a.low >= -b.low);
    return inside ? Interval<T>{apply(op, a.low, b.low), apply(op, a.high, b.low)}
                  : Interval<T>{0, greater<T>(b.high, 1) - 1};
  } else {
    return at_points(op, a, b);
  }
}

template <class T>
FOVEATE_INLINE Interval<T> bound(Select, Interval<bool> condition, Interval<T> a, Interval<T> b) {
  return condition.low ? a : (condition.high ? hull(a, b) : b);
}

template <class Stored, class T>
FOVEATE_INLINE Interval<Held<Stored>> bound(Cast<Stored> op, Interval<T> a) {
  using To = Held<Stored>;
  const Interval<To> all = storable<Stored>();
  if (!a.ordered()) return all;
  if constexpr (kSame<To, bool>) {
    return {!a.holds(0), !a.point() || !a.holds(0)};
  } else {
    if constexpr (!Real<To>) {
      if (convert<i64>(a.low) < all.low || convert<i64>(a.high) > all.high) return all;
    }
    return {apply(op, a.low), apply(op, a.high)};
  }
}

}  // namespace op
}  // namespace foveate
