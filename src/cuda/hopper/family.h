// Hopper's own kernels: TMA, wgmma, and warps with separate jobs.
#pragma once

#include <algorithm>

#include "src/common/dtype.h"
#include "src/cuda/family.h"
#include "src/cuda/tensor_maps.h"

namespace foveate::cuda::hopper {

const ForwardKernels& forward_kernels();
const BackwardKernels& backward_kernels();
const GatherKernels& gather_kernels();
const IndexerKernels& indexer_kernels();

// Only those that take the bias as tiles, if any does.
template <class Shape>
std::vector<Shape> with_bias_tiles(std::vector<Shape> shapes) {
  const auto without = [](const Shape& shape) { return shape.bias_bytes == 0; };
  if (!std::ranges::all_of(shapes, without)) std::erase_if(shapes, without);
  return shapes;
}

// TMA moves e4m3 as pairs.
inline TensorView in_two_bytes(TensorView tensor) {
  if (size_of(tensor.dtype) == 2) return tensor;
  tensor.sizes[3] /= 2;
  for (int axis = 0; axis < 3; ++axis) tensor.strides[axis] /= 2;
  return tensor;
}

// It takes no fp32, pages only if TMA can copy them in pieces, and tangents only if a warpgroup can
// hold the output twice.
inline bool supports(const Target& target, const Demands& demands) {
  return target.arch == "sm_90a" && demands.dtype != DType::kFloat32 &&
         demands.page_size % kLeastPieceRows == 0 && !demands.has_odd_bytes &&
         2 * demands.tangent_columns <= kWidestResult;
}

inline Family family() {
  return {.name = "hopper",
          .tuning_mark = "",
          .supports = supports,
          .can_read = tma_can_address,
          .persistent = true,
          .forward = forward_kernels(),
          .backward = backward_kernels(),
          .gather = gather_kernels(),
          .indexer = indexer_kernels(),
          .has_eight_bits = true};
}

}  // namespace foveate::cuda::hopper
