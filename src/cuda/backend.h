#pragma once

#include <memory>
#include <string>

#include "src/plan/backend.h"
#include "src/plan/sparse_backend.h"

namespace foveate::cuda {

std::unique_ptr<Backend> make_backend(const Context& context);
std::unique_ptr<SparseBackend> make_sparse_backend(const Context& context);

// One that compiles for `arch` without a GPU. It can only `prepare` and `describe`.
std::unique_ptr<Backend> make_compiler(const Context& context, const std::string& arch);

}  // namespace foveate::cuda
