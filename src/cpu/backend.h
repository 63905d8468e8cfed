#pragma once

#include <memory>

#include "src/plan/backend.h"
#include "src/plan/sparse_backend.h"

namespace foveate::cpu {

std::unique_ptr<Backend> make_backend(const Context& context);
std::unique_ptr<SparseBackend> make_sparse_backend(const Context& context);

}  // namespace foveate::cpu
