// Hopper's own kernels: TMA, wgmma, and warps with separate jobs.
#pragma once

#include "src/cuda/family.h"
#include "src/cuda/tensor_maps.h"

namespace foveate::cuda::hopper {

const ForwardKernels& forward_kernels();
const BackwardKernels& backward_kernels();
const GatherKernels& gather_kernels();
const IndexerKernels& indexer_kernels();

// It takes no fp32, and pages only if TMA can copy them in pieces.
inline bool supports(const Target& target, const Demands& demands) {
  constexpr int kWidestHead = 256;  // Of one wgmma's result.
  return target.arch == "sm_90a" && demands.dtype != DType::kFloat32 &&
         demands.widest_head <= kWidestHead && demands.page_size % kLeastPieceRows == 0;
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
          .indexer = indexer_kernels()};
}

}  // namespace foveate::cuda::hopper
