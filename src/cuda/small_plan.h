// A plan of few tiles is made on the host and goes with the kernel's arguments: a launch of one
// wave would take longer to plan on the device than skipping saves.
#pragma once

#include "src/plan/work.h"

namespace foveate::cuda {

bool has_small_plan(const Program& mask, const Tiling& tiling);

SmallPlan small_plan(const BoundFunction& mask, const Tiling& tiling);

}  // namespace foveate::cuda
