#include "src/ops/bias.h"

#include <algorithm>

#include "src/codegen/functor.h"
#include "src/cuda/tensor_maps.h"

namespace foveate {
namespace {

// With fewer queries, heads that share a tile gain more.
constexpr i64 kFewestQueries = 16;

// A copy must be no larger than the tensor's own memory, nor than the call's pairs.
bool is_cheap_to_copy(const TensorView& tensor, MaskShape shape) {
  double copied = 1, spanned = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const auto size = static_cast<double>(tensor.sizes[axis]);
    if (axis == tensor.rank - 1 || tensor.strides[axis] != 0) copied *= size;
    spanned += (size - 1) * static_cast<double>(tensor.strides[axis]);
  }
  return copied <= std::min(spanned, static_cast<double>(shape.batches * shape.heads) *
                                         static_cast<double>(shape.queries * shape.keys));
}

}  // namespace

std::optional<TensorView> bias_of(const Function& score, const Program& program, MaskShape shape) {
  if (!program.pair_read || shape.queries < kFewestQueries || !is_short(program)) {
    return std::nullopt;
  }
  const TensorView& tensor = score.tensors[program.graph[program.pair_read->load].value];
  TensorView bias{tensor.data, tensor.dtype, tensor.device, 4, {1, 1}};
  std::copy_n(tensor.sizes.begin(), tensor.rank, bias.sizes.begin() + 4 - tensor.rank);
  std::copy_n(tensor.strides.begin(), tensor.rank, bias.strides.begin() + 4 - tensor.rank);
  const int keys = program.pair_read->along_keys ? 3 : 2, queries = 5 - keys;
  bias.sizes[queries] = std::min(bias.sizes[queries], shape.queries);
  bias.sizes[keys] = std::min(bias.sizes[keys], shape.keys);
  const bool empty = std::count(bias.sizes.begin(), bias.sizes.begin() + 4, 0) > 0;
  if (empty || !(cuda::tma_can_address(bias) || is_cheap_to_copy(bias, shape))) return std::nullopt;
  return bias;
}

}  // namespace foveate
