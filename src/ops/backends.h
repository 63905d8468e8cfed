// The only place that knows which back ends there are. Every operation starts here, so this is
// where an earlier call's fault is raised.
#pragma once

#include "foveate/faults.h"
#include "src/cpu/backend.h"
#include "src/cuda/backend.h"
#include "src/tune/choice.h"

namespace foveate {

// With `arch`, one that compiles for such a GPU, and can only prepare and describe.
inline std::unique_ptr<Backend> backend_for(const Context& context, const std::string& arch = {}) {
  if (arch.empty()) raise_faults();
  if (context.device == kCpu && arch.empty()) return cpu::make_backend(context);
  return (tune::is_survey(context) ? cuda::make_surveyor : cuda::make_backend)(context, arch);
}

inline std::unique_ptr<SparseBackend> sparse_backend_for(const Context& context,
                                                         const std::string& arch = {}) {
  if (arch.empty()) raise_faults();
  if (context.device == kCpu && arch.empty()) return cpu::make_sparse_backend(context);
  return (tune::is_survey(context) ? cuda::make_sparse_surveyor : cuda::make_sparse_backend)(
      context, arch);
}

}  // namespace foveate
