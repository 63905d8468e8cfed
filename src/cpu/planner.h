#pragma once

#include <vector>

#include "kernels/params/plan.h"
#include "src/cpu/vector_kernels.h"
#include "src/expr/bind.h"

namespace foveate::cpu {

// Bounds decide most tiles; the others are evaluated. So every class is exact.
std::vector<TileWord> classify(const VectorKernels& kernels, const BoundFunction& mask,
                               const Tiling& tiling, int threads);

}  // namespace foveate::cpu
