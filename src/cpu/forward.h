#pragma once

#include "src/cpu/vector_kernels.h"
#include "src/plan/work.h"

namespace foveate::cpu {

// One thread computes each row, in a fixed order, so the thread count changes no bit.
void run_forward(const VectorKernels& kernels, const Attention& call, int threads);

}  // namespace foveate::cpu
