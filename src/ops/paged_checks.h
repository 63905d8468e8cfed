#pragma once

#include "foveate/paged_attention.h"
#include "src/plan/backend.h"

namespace foveate {

// Dtypes, shapes and devices.
Requests check_paged(const Context& context, const PagedArguments& arguments);
void check_paged_output(const PagedArguments& arguments, const TensorView& out);
// What the lengths and the table hold. It waits for the device.
void check_paged_values(Backend& backend, const PagedArguments& arguments,
                        const Requests& requests);

}  // namespace foveate
