#pragma once

#include "foveate/function.h"
#include "kernels/params/ends.h"

namespace foveate {

// Those that the mask states. It must have been checked.
Ends ends_of(const Function& mask);

}  // namespace foveate
