#pragma once

#include "src/cuda/queue.h"

namespace foveate::cuda {

Schedule schedule_for(const Target& target, const Attention& call, const ForwardShape& shape,
                      const tune::Config& config);

// Launches the forward kernel, and all that must run before and after it.
void launch_forward(const Queue& queue, const ForwardModule& module, const tune::Config& config,
                    const Attention& call);

}  // namespace foveate::cuda
