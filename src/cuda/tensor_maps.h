// Tensors of four axes and 16-bit elements, as TMA sees them.
#pragma once

#include "foveate/tensor.h"
#include "kernels/params/forward.h"
#include "kernels/params/repack.h"

namespace foveate::cuda {

bool tma_can_address(const TensorView& tensor);
// Whether its rows also end at multiples of 16 bytes.
bool tma_can_store(const TensorView& tensor);

inline StridedRows rows_of(const TensorView& tensor) {
  return {tensor.data,
          {tensor.strides[0], tensor.strides[1], tensor.strides[2]},
          static_cast<int>(tensor.sizes[3])};
}

// For copies of `heads` heads of `rows` rows of one slab.
TensorMap tensor_map(const TensorView& tensor, int rows, int heads = 1);

// How to copy a tensor so that TMA can address it. A broadcast axis is copied once.
struct Repacking {
  RepackParams params;
  TensorView copy;  // Its data, like `params.to`, is left null.
  i64 rows;
};
Repacking repacking_of(const TensorView& tensor);

}  // namespace foveate::cuda
