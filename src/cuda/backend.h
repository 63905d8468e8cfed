#pragma once

#include <memory>
#include <string>

#include "src/plan/backend.h"
#include "src/plan/sparse_backend.h"

namespace foveate::cuda {

// With `arch`, it compiles for such a GPU, needs none, and can only prepare and describe.
std::unique_ptr<Backend> make_backend(const Context& context, const std::string& arch);
std::unique_ptr<SparseBackend> make_sparse_backend(const Context& context, const std::string& arch);

// These run nothing, but give the context's steering a job for each launch that is to be tuned.
std::unique_ptr<Backend> make_surveyor(const Context& context, const std::string& arch);
std::unique_ptr<SparseBackend> make_sparse_surveyor(const Context& context,
                                                    const std::string& arch);

}  // namespace foveate::cuda
