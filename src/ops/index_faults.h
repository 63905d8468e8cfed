// Finds indices that leave their captured tensor. Kernels clamp them, so this only reports.
#pragma once

#include "src/ops/faults.h"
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
// The second looks at every pair, but not at indices that depend on the score. Like the third, it
// leaves them to a later call unless `faults` raises at once.
void search_for_faults(Backend& backend, Faults& faults, FunctionInUse used, Role role,
                       MaskShape shape, const FunctionInUse* where = nullptr);
// The third finds those by running `call` with another score.
void search_for_score_faults(Backend& backend, Faults& faults, const Context& context,
                             const Function& score, const Attention& call, float scale);

}  // namespace foveate
