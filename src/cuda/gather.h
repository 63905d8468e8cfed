// Launches the kernels in which each query gathers its keys.
#pragma once

#include "src/cuda/queue.h"
#include "src/plan/sparse_backend.h"

namespace foveate::cuda {

void launch_attend(const Queue& queue, const Gather& call, const SparseResults& results);
void launch_sum_heads(const Queue& queue, const Gather& call, GatherJob job, const float* per_row,
                      float* per_slot);
void launch_differentiate(const Queue& queue, const Gather& call, const GatherGradients& gradients);

}  // namespace foveate::cuda
