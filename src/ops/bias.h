#pragma once

#include <optional>

#include "src/expr/bind.h"

namespace foveate {

// The part of its tensor that a score's pair read can reach, with four axes. There is none if
// entries are better loaded one by one.
std::optional<TensorView> bias_of(const Function& score, const Program& program, MaskShape shape);

}  // namespace foveate
