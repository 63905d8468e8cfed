#pragma once

#include "foveate/paged_attention.h"
#include "src/plan/backend.h"

namespace foveate {

// Dtypes, shapes and devices.
Requests check_paged(const Context& context, const PagedArguments& arguments);
void check_paged_output(const PagedArguments& arguments, const TensorView& out);

}  // namespace foveate
