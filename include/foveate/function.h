// A mask or score function, as a list of untyped instructions. Types follow PyTorch's rules.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "foveate/tensor.h"

namespace foveate {

// clang-format off
// Name, number of operands, and the family that decides an operation's types.
#define FOVEATE_OPERATIONS(X) \
  X(Add, 2, Arithmetic) X(Subtract, 2, Arithmetic) X(Multiply, 2, Arithmetic) \
  X(FloorDivide, 2, Arithmetic) X(TruncDivide, 2, Arithmetic) X(Modulo, 2, Arithmetic) \
  X(TruncModulo, 2, Arithmetic) X(Power, 2, Arithmetic) X(Minimum, 2, Arithmetic) \
  X(Maximum, 2, Arithmetic) X(Negate, 1, Arithmetic) X(Abs, 1, Arithmetic) \
  X(Floor, 1, Rounding) X(Ceil, 1, Rounding) X(Round, 1, Rounding) X(Trunc, 1, Rounding) \
  X(Detach, 1, Rounding) \
  X(Divide, 2, Real) X(Atan2, 2, Real) X(Exp, 1, Real) X(Exp2, 1, Real) X(Expm1, 1, Real) \
  X(Log, 1, Real) X(Log2, 1, Real) X(Log10, 1, Real) X(Log1p, 1, Real) X(Sqrt, 1, Real) \
  X(Sin, 1, Real) X(Cos, 1, Real) X(Tan, 1, Real) X(Asin, 1, Real) X(Acos, 1, Real) \
  X(Atan, 1, Real) X(Sinh, 1, Real) X(Cosh, 1, Real) X(Tanh, 1, Real) X(Asinh, 1, Real) \
  X(Acosh, 1, Real) X(Atanh, 1, Real) X(Sigmoid, 1, Real) X(Erf, 1, Real) X(Erfc, 1, Real) \
  X(Less, 2, Comparison) X(LessEqual, 2, Comparison) X(Equal, 2, Comparison) \
  X(NotEqual, 2, Comparison) X(And, 2, Bitwise) X(Or, 2, Bitwise) X(Xor, 2, Bitwise) \
  X(Not, 1, Integer) X(ShiftLeft, 2, Integer) X(ShiftRight, 2, Integer)

// Instructions other than those operations, and what their three fields hold.
#define FOVEATE_STRUCTURE(X) \
  X(Batch) X(Head) X(Query) X(Key) X(Score) \
  X(Number)    /* Slot in `numbers`, dtype. Like a Python number, it adapts to the other operand. */ \
  X(Constant)  /* Integer value, dtype. A number that is compiled in. */ \
  X(Tensor)    /* Slot in `tensors`, dtype, rank. A value once every axis is subscripted. */ \
  X(Subscript) /* Tensor or subscript, index. */ \
  X(Cast)      /* Operand, dtype. */ \
  X(Select)    /* Condition, value if true, value if false. */
// clang-format on

enum class Op : std::uint8_t {
#define FOVEATE_ENUMERATE(Name, ...) k##Name,
  FOVEATE_STRUCTURE(FOVEATE_ENUMERATE) FOVEATE_OPERATIONS(FOVEATE_ENUMERATE)
#undef FOVEATE_ENUMERATE
  // Only the library's own passes make these.
  kScale,
  kSize,
  kPosition,
  kLoad,
  kParameter,
};

// Operands are the numbers of earlier instructions.
struct Instruction {
  std::int64_t op;
  std::int64_t fields[3];
};

using Number = std::variant<std::int64_t, double>;

constexpr int kMaxOperations = 4096;

// Kernels are compiled for `code` and `result`. Numbers and tensors are read at each call.
struct Function {
  std::vector<Instruction> code;
  int result = 0;
  std::vector<Number> numbers;
  std::vector<TensorView> tensors;
  std::vector<int> trainable{};  // The slots of the tensors that get a gradient.

  int add(Op op, std::int64_t a = 0, std::int64_t b = 0, std::int64_t c = 0);
  int add_constant(std::int64_t value, DType dtype = DType::kInt64);
  int add_integer(std::int64_t value);
  int add_tensor(const TensorView& tensor);
  // Appends another function's instructions, and returns the number that its first one gets.
  int add_function(const Function& other);
};

// The dtype that eager PyTorch would give the function's result.
DType result_dtype(const Function& function);

}  // namespace foveate
