#pragma once

#include <memory>

#include "src/plan/backend.h"

namespace foveate::cpu {

std::unique_ptr<Backend> make_backend(const Context& context);

}  // namespace foveate::cpu
