// Where every GPU's kernels leave a fault for the host, which reads it without waiting.
#pragma once

#include <optional>

#include "foveate/context.h"
#include "kernels/params/alarm.h"

namespace foveate::cuda {

FaultReport* mailbox(int device);
// Empties it.
std::optional<FaultReport> take_report();

// Whether FOVEATE_DEBUG asks this call to wait for its own faults, and no capture forbids that.
bool waits_for_faults(const Context& context);
void wait_for(const Context& context);

}  // namespace foveate::cuda
