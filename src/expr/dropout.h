#pragma once

#include "foveate/attention.h"

namespace foveate {

// The weights that dropout keeps, as a mask function: a hash of the seed and the position. Every
// pass and device thus agrees on them, and none stores them.
Function dropout_mask(const Dropout& dropout);

}  // namespace foveate
