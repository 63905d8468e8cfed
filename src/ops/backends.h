// The only place that knows which back ends there are. Every operation starts here, so this is
// where an earlier call's fault is raised.
#pragma once

#include "foveate/faults.h"
#include "src/cpu/backend.h"
#include "src/cuda/backend.h"

namespace foveate {

inline std::unique_ptr<Backend> backend_for(const Context& context) {
  raise_faults();
  return context.device == kCpu ? cpu::make_backend(context) : cuda::make_backend(context);
}

inline std::unique_ptr<SparseBackend> sparse_backend_for(const Context& context) {
  raise_faults();
  return context.device == kCpu ? cpu::make_sparse_backend(context)
                                : cuda::make_sparse_backend(context);
}

}  // namespace foveate
