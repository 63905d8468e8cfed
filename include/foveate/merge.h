// Joins attention's results over separate keys.
#pragma once

#include "foveate/context.h"

namespace foveate {

// `outs` is [parts, rows, size] and `lses` fp32 [parts, rows], both contiguous. `out` and `lse` are
// like one part. A part whose lse is -inf counts for nothing, whatever its output holds.
void merge_states(const Context& context, const TensorView& outs, const TensorView& lses, void* out,
                  float* lse);

}  // namespace foveate
