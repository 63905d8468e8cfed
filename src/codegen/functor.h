// A program as a CUDA functor. The text is made of operation names, types and integers only:
// nothing that a user wrote can reach it.
#pragma once

#include <string>
#include <string_view>

#include "src/expr/program.h"

namespace foveate {

// With `bounds`, the functor can also run on intervals, as the planner needs. With `exact`, it
// uses no fast math.
std::string emit_functor(const Program& program, std::string_view name, bool bounds,
                         bool exact = false);

std::string cuda_type(DType dtype);

// Whether a copy of the function for each of a thread's scores compiles in good time.
bool is_short(const Program& program);

}  // namespace foveate
