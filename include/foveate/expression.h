// Masks and score functions as C++ expressions:
//
//   record_mask([](Expr b, Expr h, Expr q, Expr kv) { return q >= kv && q - kv < 1024; })
//
// Types and results are those of the same function in Python.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "foveate/function.h"

namespace foveate {

class Expr {
 public:
  // A new value compiles nothing, unless it is an integer divisor, shift or exponent.
  template <std::integral T>
  Expr(T value)
      : Expr(Number(static_cast<std::int64_t>(value)),
             std::same_as<T, bool> ? DType::kBool : DType::kInt64) {}
  template <std::floating_point T>
  Expr(T value) : Expr(Number(static_cast<double>(value)), DType::kFloat64) {}

  // A value once every axis is subscripted. Its memory must outlive the calls that read it.
  explicit Expr(const TensorView& tensor);
  // One of FOVEATE_OPERATIONS, or Op::kSelect.
  Expr(Op op, std::vector<Expr> operands);

  Expr operator[](const Expr& index) const;
  Expr to(DType dtype) const;
  DType dtype() const;

 private:
  struct Node;
  friend class Recorder;

  Expr(Number number, DType dtype);
  explicit Expr(Node node);

  std::shared_ptr<const Node> node_;
};

using MaskExpression = std::function<Expr(Expr b, Expr h, Expr q, Expr kv)>;
using ScoreExpression = std::function<Expr(Expr score, Expr b, Expr h, Expr q, Expr kv)>;

Function record_mask(const MaskExpression& mask);
// `trainable` holds tensors that it reads, in the order that `AttentionGradients::captured` gets.
Function record_score(const ScoreExpression& score, const std::vector<TensorView>& trainable = {});

// The gradient passes at the bounds too.
Expr clamp(const Expr& a, const Expr& low, const Expr& high);

// C++ and Python disagree on `/` of two integers, so that throws: write `floor_divide` or `divide`.
Expr operator/(const Expr& a, const Expr& b);

// clang-format off
#define FOVEATE_UNARY(name, Name) \
  inline Expr name(const Expr& a) { return {Op::k##Name, {a}}; }
#define FOVEATE_BINARY(name, Name) \
  inline Expr name(const Expr& a, const Expr& b) { return {Op::k##Name, {a, b}}; }

// `%` and `floor_divide` round toward minus infinity, `fmod` and `trunc_divide` toward zero.
FOVEATE_BINARY(operator+, Add) FOVEATE_BINARY(operator-, Subtract)
FOVEATE_BINARY(operator*, Multiply) FOVEATE_BINARY(divide, Divide)
FOVEATE_BINARY(operator%, Modulo) FOVEATE_BINARY(floor_divide, FloorDivide)
FOVEATE_BINARY(fmod, TruncModulo) FOVEATE_BINARY(trunc_divide, TruncDivide)
FOVEATE_BINARY(pow, Power) FOVEATE_BINARY(atan2, Atan2)
FOVEATE_BINARY(minimum, Minimum) FOVEATE_BINARY(maximum, Maximum)
FOVEATE_BINARY(operator<, Less) FOVEATE_BINARY(operator<=, LessEqual)
FOVEATE_BINARY(operator==, Equal) FOVEATE_BINARY(operator!=, NotEqual)
FOVEATE_BINARY(operator&, And) FOVEATE_BINARY(operator|, Or) FOVEATE_BINARY(operator^, Xor)
FOVEATE_BINARY(operator<<, ShiftLeft) FOVEATE_BINARY(operator>>, ShiftRight)
FOVEATE_UNARY(operator-, Negate) FOVEATE_UNARY(operator~, Not) FOVEATE_UNARY(abs, Abs)
FOVEATE_UNARY(floor, Floor) FOVEATE_UNARY(ceil, Ceil) FOVEATE_UNARY(round, Round)
FOVEATE_UNARY(trunc, Trunc) FOVEATE_UNARY(detach, Detach)
FOVEATE_UNARY(exp, Exp) FOVEATE_UNARY(exp2, Exp2) FOVEATE_UNARY(expm1, Expm1)
FOVEATE_UNARY(log, Log) FOVEATE_UNARY(log2, Log2) FOVEATE_UNARY(log10, Log10)
FOVEATE_UNARY(log1p, Log1p) FOVEATE_UNARY(sqrt, Sqrt)
FOVEATE_UNARY(sin, Sin) FOVEATE_UNARY(cos, Cos) FOVEATE_UNARY(tan, Tan)
FOVEATE_UNARY(asin, Asin) FOVEATE_UNARY(acos, Acos) FOVEATE_UNARY(atan, Atan)
FOVEATE_UNARY(sinh, Sinh) FOVEATE_UNARY(cosh, Cosh) FOVEATE_UNARY(tanh, Tanh)
FOVEATE_UNARY(asinh, Asinh) FOVEATE_UNARY(acosh, Acosh) FOVEATE_UNARY(atanh, Atanh)
FOVEATE_UNARY(sigmoid, Sigmoid) FOVEATE_UNARY(erf, Erf) FOVEATE_UNARY(erfc, Erfc)

inline Expr operator>(const Expr& a, const Expr& b) { return b < a; }
inline Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }
#undef FOVEATE_UNARY
#undef FOVEATE_BINARY
// clang-format on

// Both sides are evaluated, so the first cannot guard an index in the second.
inline Expr operator&&(const Expr& a, const Expr& b) {
  return a.to(DType::kBool) & b.to(DType::kBool);
}
inline Expr operator||(const Expr& a, const Expr& b) {
  return a.to(DType::kBool) | b.to(DType::kBool);
}
inline Expr operator!(const Expr& a) { return ~a.to(DType::kBool); }

// In place of `if` and `?:`, which would choose once for all pairs.
inline Expr where(const Expr& condition, const Expr& a, const Expr& b) {
  return {Op::kSelect, {condition, a, b}};
}

}  // namespace foveate
