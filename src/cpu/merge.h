#pragma once

#include "foveate/tensor.h"
#include "kernels/params/merge.h"

namespace foveate::cpu {

void run_merge(DType dtype, const MergeParams& params, int threads);

}  // namespace foveate::cpu
