#pragma once

#include <string>

#include "src/expr/bind.h"

namespace foveate {

// The share of pairs that a mask keeps, from a sample, as a power of two: "1", "1/2" ... "1/64".
// It is "unknown" if the mask reads a tensor, since the host never waits to see one.
std::string kept_share_of(const BoundFunction& mask, MaskShape shape);

}  // namespace foveate
