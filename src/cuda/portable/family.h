// The kernels for sm_80 and later: cp.async and mma.sync, with all warps alike.
#pragma once

#include "src/cuda/family.h"
#include "src/cuda/tensor_maps.h"

namespace foveate::cuda::portable {

const ForwardKernels& forward_kernels();
const BackwardKernels& backward_kernels();
const GatherKernels& gather_kernels();
const IndexerKernels& indexer_kernels();

inline Family family() {
  return {.name = "portable",
          .tuning_mark = "+portable",
          .supports = [](const Target&, const Demands&) { return true; },
          .can_read = tma_can_store,
          .persistent = false,
          .forward = forward_kernels(),
          .backward = backward_kernels(),
          .gather = gather_kernels(),
          .indexer = indexer_kernels()};
}

}  // namespace foveate::cuda::portable
