#include "src/expr/typing.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "foveate/error.h"

namespace foveate {
namespace {

// What an instruction yields: a value, or a tensor with axes left to subscript.
struct Typed {
  int node = -1;
  DType dtype = DType::kBool;
  bool is_number = false;
  int tensor = -1;
  std::vector<int> positions{};
};

int category(DType dtype) { return dtype == DType::kBool ? 0 : (is_real(dtype) ? 2 : 1); }

DType promote(DType a, DType b) {
  const auto [low, high] = std::minmax(a, b);
  if (low == DType::kUInt8 && high == DType::kInt8) return DType::kInt16;
  if (low == DType::kFloat16 && high == DType::kBFloat16) return DType::kFloat32;
  return high;
}

DType dtype_as_tensor(const Typed& value) {
  return value.is_number && is_real(value.dtype) ? DType::kFloat32 : value.dtype;
}

// A number decides the result only if it is of a higher category than the tensor.
DType common_dtype(const Typed& a, const Typed& b) {
  if (a.is_number == b.is_number) return promote(dtype_as_tensor(a), dtype_as_tensor(b));
  const Typed &number = a.is_number ? a : b, &tensor = a.is_number ? b : a;
  return category(number.dtype) > category(tensor.dtype) ? dtype_as_tensor(number) : tensor.dtype;
}

void require(bool well_formed) {
  if (!well_formed) throw ValueError("a function's instructions are malformed");
}

DType dtype_field(i64 field) {
  require(field >= 0 && field <= static_cast<i64>(DType::kFloat8E5M2));
  return static_cast<DType>(field);
}

class Typer {
 public:
  explicit Typer(const Function& function) : function_(function) {}

  TypedFunction run() && {
    for (const Instruction& instruction : function_.code) values_.push_back(type(instruction));
    const Typed& result = value(function_.result);
    const DType dtype = dtype_as_tensor(result);
    const int node = graph_.cast(result.node, dtype);
    return {std::move(graph_), node, dtype, std::move(accesses_)};
  }

 private:
  const Typed& value(i64 index) const {
    require(index >= 0 && index < std::ssize(values_) && values_[index].node >= 0);
    return values_[index];
  }

  Typed type(const Instruction& instruction) {
    require(instruction.op >= 0 && instruction.op < static_cast<i64>(Op::kScale));
    const auto op = static_cast<Op>(instruction.op);
    const auto [a, b, c] = instruction.fields;
    switch (op) {
      case Op::kBatch:
      case Op::kHead:
      case Op::kQuery:
      case Op::kKey: return {graph_.add({op, DType::kInt64}), DType::kInt64};
      case Op::kScore: {
        const int product = graph_.add({op, DType::kFloat32});
        const int scale = graph_.add({Op::kScale, DType::kFloat32});
        return {graph_.operation(Op::kMultiply, {product, scale}), DType::kFloat32};
      }
      case Op::kNumber:
        require(a >= 0 && a < std::ssize(function_.numbers) &&
                held(dtype_field(b)) == dtype_field(b));
        return {graph_.add({op, dtype_field(b), {}, a}), dtype_field(b), true};
      case Op::kConstant:
        return {graph_.constant(a, held(dtype_field(b))), held(dtype_field(b)), true};
      case Op::kTensor:
        require(a >= 0 && c >= 0 && c <= kMaxRank);
        ranks_.resize(std::max<std::size_t>(ranks_.size(), a + 1));
        ranks_[a] = c;
        return load_if_complete({-1, dtype_field(b), false, static_cast<int>(a)});
      case Op::kSubscript: return subscript(a, b);
      case Op::kCast: return cast(value(a), dtype_field(b));
      case Op::kSelect: return select(value(a), value(b), value(c));
      default: return operation(op, value(a), value(info_of(op).arity == 2 ? b : a));
    }
  }

  Typed load_if_complete(Typed tensor) {
    if (std::ssize(tensor.positions) < ranks_[tensor.tensor]) return tensor;
    const int node = graph_.add({Op::kLoad, tensor.dtype, tensor.positions, tensor.tensor});
    return {node, is_read_only(tensor.dtype) ? held(tensor.dtype) : tensor.dtype};
  }

  Typed subscript(i64 base, i64 index) {
    require(base >= 0 && base < std::ssize(values_) && values_[base].tensor >= 0);
    if (category(value(index).dtype) != 1) {
      throw TypeError(concat("an index into a captured tensor is ",
                             name_of(dtype_as_tensor(value(index))),
                             " but must be an integer: write index.long()"));
    }
    Typed tensor = values_[base];
    const int axis = static_cast<int>(tensor.positions.size());
    const int node = graph_.cast(value(index).node, DType::kInt64);
    const int size = graph_.add({Op::kSize, DType::kInt64, {}, tensor.tensor * kMaxRank + axis});
    accesses_.push_back({static_cast<int>(index), node, tensor.tensor, axis});
    tensor.positions.push_back(graph_.operation(Op::kPosition, {node, size}));
    return load_if_complete(std::move(tensor));
  }

  Typed cast(const Typed& from, DType dtype) {
    if (is_read_only(dtype)) {
      throw TypeError(
          concat("a function cannot cast to ", name_of(dtype), ": cast to ", name_of(held(dtype))));
    }
    return {graph_.cast(from.node, dtype), dtype};
  }

  Typed select(const Typed& condition, const Typed& a, const Typed& b) {
    if (condition.dtype != DType::kBool) {
      throw TypeError(concat("the condition of torch.where is ",
                             name_of(dtype_as_tensor(condition)), " but must be torch.bool"));
    }
    const DType dtype = common_dtype(a, b);
    return {
        graph_.operation(Op::kSelect, {condition.node, cast(a, dtype).node, cast(b, dtype).node}),
        dtype};
  }

  // A unary operation gets its operand twice.
  Typed operation(Op op, const Typed& a, const Typed& b) {
    const OpInfo info = info_of(op);
    DType dtype = common_dtype(a, b);
    if (info.family == Family::kRounding && !is_real(dtype)) return cast(a, dtype);
    if (info.family == Family::kReal && !is_real(dtype)) dtype = DType::kFloat32;
    if ((info.family == Family::kBitwise || info.family == Family::kInteger) && is_real(dtype)) {
      throw TypeError(
          concat("a bit operation (", info.name, ") got ", name_of(dtype),
                 " but needs integers or torch.bool. Comparisons beside & and | need parentheses"));
    }
    if (dtype == DType::kBool) return boolean(op, a.node, b.node);

    const bool divides_whole = op == Op::kFloorDivide || op == Op::kTruncDivide;
    if (divides_whole && is_real(dtype) && held(dtype) != dtype && !b.is_number) {
      return quotient_in_16_bits(op, cast(a, dtype), cast(b, dtype));
    }
    const bool compares = info.family == Family::kComparison;
    // As in PyTorch, a number is not rounded to a 16-bit float before it scales one.
    const bool scales = op == Op::kMultiply || op == Op::kDivide || divides_whole;
    const auto operand = [&](const Typed& value) {
      return graph_.cast(value.node,
                         value.is_number && scales && is_real(dtype) ? held(dtype) : dtype);
    };
    std::vector<int> operands{operand(a)};
    if (info.arity == 2) operands.push_back(operand(b));
    const bool fixed_power = op == Op::kPower && graph_[b.node].op == Op::kConstant && b.is_number;
    const int node = fixed_power ? power(operands[0], b.node) : graph_.operation(op, operands);
    return compares ? Typed{node, DType::kBool} : Typed{graph_.cast(node, dtype), dtype};
  }

  // PyTorch rounds after each of these steps, which can change the whole number.
  Typed quotient_in_16_bits(Op op, const Typed& a, const Typed& b) {
    const auto unary = [&](Op name, const Typed& x) { return operation(name, x, x); };
    if (op == Op::kTruncDivide) return unary(Op::kTrunc, operation(Op::kDivide, a, b));
    const Typed zero{graph_.constant(0, a.dtype), a.dtype};
    const Typed one{graph_.constant(1, a.dtype), a.dtype};
    const Typed remainder = operation(Op::kTruncModulo, a, b);
    const Typed opposes =
        operation(Op::kLess, operation(Op::kMultiply, cast(remainder, DType::kFloat64), b), zero);
    const Typed truncated = operation(Op::kDivide, operation(Op::kSubtract, a, remainder), b);
    const Typed near = select(opposes, operation(Op::kSubtract, truncated, one), truncated);
    const Typed floor = unary(Op::kFloor, near), above = operation(Op::kSubtract, near, floor);
    const Typed past_half = operation(Op::kLess, one, operation(Op::kAdd, above, above));
    const Typed whole = select(past_half, operation(Op::kAdd, floor, one), floor);
    const Typed trivial =
        operation(Op::kOr, operation(Op::kEqual, b, zero), operation(Op::kEqual, near, zero));
    return select(trivial, unary(Op::kTrunc, operation(Op::kDivide, a, b)), whole);
  }

  Typed boolean(Op op, int a, int b) {
    if (op == Op::kSubtract || op == Op::kNegate) {
      throw TypeError("torch.bool values cannot be subtracted or negated: write a ^ b or ~a");
    }
    if (op == Op::kNot) return {graph_.operation(Op::kXor, {a, graph_.constant(1, DType::kBool)})};
    if (info_of(op).family == Family::kBitwise) return {graph_.operation(op, {a, b})};
    const Typed left{graph_.cast(a, DType::kInt32), DType::kInt32};
    const Typed right{graph_.cast(b, DType::kInt32), DType::kInt32};
    return cast(operation(op, left, right), DType::kBool);
  }

  int power(int base, int exponent) {
    constexpr i64 kMostMultiplied = 4;
    const DType type = graph_[base].type();
    const i64 count = graph_[graph_.cast(exponent, DType::kInt64)].value;
    if (count < 0 && !is_real(type)) {
      throw ValueError("an integer cannot be raised to a negative power: write x.float() ** n");
    }
    if (count < -kMostMultiplied || count > kMostMultiplied) {
      return graph_.operation(Op::kPower, {base, graph_.cast(exponent, type)});
    }
    const int one = graph_.constant(1, type);
    int product = count == 0 ? one : base;
    for (i64 i = 1; i < std::abs(count); ++i) {
      product = graph_.operation(Op::kMultiply, {product, base});
    }
    return count < 0 ? graph_.operation(Op::kDivide, {one, product}) : product;
  }

  const Function& function_;
  Graph graph_;
  std::vector<Typed> values_;
  std::vector<i64> ranks_;
  std::vector<Access> accesses_;
};

}  // namespace

TypedFunction assign_types(const Function& function) { return Typer(function).run(); }

DType result_dtype(const Function& function) { return assign_types(function).dtype; }

}  // namespace foveate
