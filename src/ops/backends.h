// The only place that knows which back ends there are.
#pragma once

#include "src/cpu/backend.h"
#include "src/cuda/backend.h"

namespace foveate {

inline std::unique_ptr<Backend> backend_for(const Context& context) {
  return context.device == kCpu ? cpu::make_backend(context) : cuda::make_backend(context);
}

inline std::unique_ptr<SparseBackend> sparse_backend_for(const Context& context) {
  return context.device == kCpu ? cpu::make_sparse_backend(context)
                                : cuda::make_sparse_backend(context);
}

}  // namespace foveate
