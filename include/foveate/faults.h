// Faults that lie in a tensor's values, such as a page that does not exist.
//
// The CPU throws at once. A GPU's kernel flags the fault, and the first call of any operation after
// that kernel has ended throws it.
#pragma once

#include <cstdint>
#include <string>

#include "foveate/context.h"

namespace foveate {

// Throws a fault that has been flagged, if there is one. It does not wait for the device.
void raise_faults();

// Makes it a ValueError with this message if `broken`, on the context's device, is positive.
// Messages are kept for good, so they must be few.
void require(const Context& context, const std::int32_t* broken, const std::string& message);

}  // namespace foveate
