// What calls must have in common to share a tuning result.
#pragma once

#include "src/cuda/target.h"
#include "src/plan/sparse_backend.h"
#include "src/plan/work.h"
#include "src/tune/choice.h"

namespace foveate::cuda {

// Each refers to its arguments.
tune::Key tuning_key(const Attention& call, const Target& target);
tune::Key tuning_key(const Attention& call, const Backward& backward, const Target& target);
tune::Key tuning_key(const Gather& call, const GatherShape& shape, bool has_output,
                     const Target& target);
tune::Key tuning_key(const Indexing& call, const Target& target);

}  // namespace foveate::cuda
