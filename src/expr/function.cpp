#include "foveate/function.h"

#include "src/expr/operations.h"

namespace foveate {

OpInfo info_of(Op op) {
  switch (op) {
#define FOVEATE_CASE(Name, arity, Kind) \
  case Op::k##Name: return {#Name, arity, Family::k##Kind};
    FOVEATE_OPERATIONS(FOVEATE_CASE)
    FOVEATE_CASE(Position, 2, Integer)
    FOVEATE_CASE(Cast, 1, Structure)
    FOVEATE_CASE(Subscript, 2, Structure)
    FOVEATE_CASE(Select, 3, Structure)
#undef FOVEATE_CASE
    default: return {"", 0, Family::kStructure};
  }
}

int Function::add(Op op, i64 a, i64 b, i64 c) {
  code.push_back({static_cast<i64>(op), {a, b, c}});
  return static_cast<int>(code.size()) - 1;
}

int Function::add_constant(i64 value, DType dtype) {
  return add(Op::kConstant, value, static_cast<i64>(dtype));
}

int Function::add_integer(i64 value) {
  numbers.emplace_back(value);
  return add(Op::kNumber, std::ssize(numbers) - 1, static_cast<i64>(DType::kInt64));
}

int Function::add_tensor(const TensorView& tensor) {
  tensors.push_back(tensor);
  return add(Op::kTensor, std::ssize(tensors) - 1, static_cast<i64>(tensor.dtype), tensor.rank);
}

int Function::add_function(const Function& other) {
  const int first = static_cast<int>(code.size());
  for (Instruction instruction : other.code) {
    const auto op = static_cast<Op>(instruction.op);
    for (int i = 0; i < info_of(op).arity; ++i) instruction.fields[i] += first;
    if (op == Op::kNumber) instruction.fields[0] += std::ssize(numbers);
    if (op == Op::kTensor) instruction.fields[0] += std::ssize(tensors);
    code.push_back(instruction);
  }
  numbers.insert(numbers.end(), other.numbers.begin(), other.numbers.end());
  tensors.insert(tensors.end(), other.tensors.begin(), other.tensors.end());
  return first;
}

}  // namespace foveate
