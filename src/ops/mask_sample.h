#pragma once

#include "src/plan/work.h"

namespace foveate {

// It tells nothing of a mask that reads a tensor, since the host never waits to see one.
MaskSample sample_of(const BoundFunction& mask, MaskShape shape);

}  // namespace foveate
