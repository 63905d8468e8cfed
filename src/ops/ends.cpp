#include "src/ops/ends.h"

#include <algorithm>

namespace foveate {

Ends ends_of(const Function& mask) {
  Ends ends;
  const auto is_end = [](const TensorView& tensor) {
    return tensor.rank == 0 && tensor.dtype == DType::kInt32;
  };
  if (std::ranges::none_of(mask.tensors, is_end)) return ends;
  const auto op_at = [&](i64 index) { return static_cast<Op>(mask.code[index].op); };
  // Operands come before their users, so one sweep finds all that the result requires.
  std::vector<bool> required(mask.code.size());
  required[mask.result] = true;
  for (int index = mask.result; index >= 0; --index) {
    if (!required[index]) continue;
    const i64 left = mask.code[index].fields[0], right = mask.code[index].fields[1];
    if (op_at(index) == Op::kAnd) required[left] = required[right] = true;
    if (op_at(index) != Op::kLess || op_at(right) != Op::kTensor) continue;
    const TensorView& tensor = mask.tensors[mask.code[right].fields[0]];
    if (!is_end(tensor)) continue;
    if (op_at(left) == Op::kQuery) ends.queries.at = static_cast<const int*>(tensor.data);
    if (op_at(left) == Op::kKey) ends.keys.at = static_cast<const int*>(tensor.data);
  }
  return ends;
}

}  // namespace foveate
