#pragma once

#include "src/cpu/vector_kernels.h"
#include "src/plan/work.h"

namespace foveate::cpu {

// The shapes alone fix the order of every sum, so the thread count changes no bit.
void run_backward(const VectorKernels& kernels, const Attention& call, const Backward& backward,
                  int threads);

}  // namespace foveate::cpu
