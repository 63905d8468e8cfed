// Finds indices that leave their captured tensor. Kernels clamp them, so this only reports.
#pragma once

#include "src/plan/backend.h"

namespace foveate {

struct FunctionInUse {
  const Function& function;
  const BoundFunction& bound;
};

// These throw IndexError. With `where`, only the pairs that this mask keeps count.
// The first needs no device, and finds what the shapes alone prove.
void refuse_proven_faults(FunctionInUse used, Role role, MaskShape shape,
                          const FunctionInUse* where = nullptr);
// The second looks at every pair, but not at indices that depend on the score.
void search_for_faults(Backend& backend, FunctionInUse used, Role role, MaskShape shape,
                       const FunctionInUse* where = nullptr);
// The third finds those by running `call` once for each. The back end must be prepared anew.
void search_for_score_faults(Backend& backend, const Context& context, const Function& score,
                             const Attention& call, float scale);

}  // namespace foveate
