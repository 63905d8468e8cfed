// Tensors of four axes, as TMA sees them. `cp.async` needs what its stores do.
#pragma once

#include "kernels/params/repack.h"
#include "src/cuda/family.h"

namespace foveate::cuda {

bool tma_can_address(const TensorView& tensor);
// Whether its rows also end at multiples of 16 bytes.
bool tma_can_store(const TensorView& tensor);

// For copies of `heads` heads of `rows` rows of one slab of 16-bit elements.
TensorMap tensor_map(const TensorView& tensor, int rows, int heads = 1);

// For the lines of a bias that a tile of `rows` by `columns` reads, in units of 16 bits.
TensorMap bias_map(const ReadyBias& bias, int rows, int columns);

// How to copy a tensor so that TMA can address it. A broadcast axis is copied once.
struct Repacking {
  RepackParams params;
  TensorView copy;  // Its data, like `params.to`, is left null.
  i64 rows;
};
Repacking repacking_of(const TensorView& tensor);

}  // namespace foveate::cuda
