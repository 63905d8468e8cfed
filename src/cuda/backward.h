#pragma once

#include "src/cuda/queue.h"

namespace foveate::cuda {

// Launches each module's pass, and all that must run before and after them.
void launch_backward(const Queue& queue, const BackwardModules& modules, const tune::Config& config,
                     const Attention& call, const Backward& backward);

}  // namespace foveate::cuda
