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

// A function of a functor's words and of intervals of `b`, `h`, `q` and `kv`, which bounds the
// whole program over that box.
std::string emit_range(const Program& program, std::string_view name);

std::string cuda_type(DType dtype);

// Whether a copy of the function for each of a thread's scores compiles in good time.
bool is_short(const Program& program);

}  // namespace foveate
