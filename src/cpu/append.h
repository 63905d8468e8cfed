#pragma once

#include "foveate/tensor.h"
#include "kernels/params/append.h"

namespace foveate::cpu {

void run_append(DType dtype, bool quantizes, const AppendParams& params, int threads);

}  // namespace foveate::cpu
