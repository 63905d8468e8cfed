#pragma once

#include <string>

#include "foveate/tensor.h"
#include "kernels/base.h"

namespace foveate::cuda {

// What to compile for. With `device` kCpu, nothing is loaded.
struct Target {
  std::string arch;
  int device;
  int multiprocessors;
  i64 cache_bytes;
  int shared_bytes;    // The most that a block can have.
  bool hopper;         // Whether Hopper's own kernels may run. They take no fp32.
  bool green = false;  // Whether the multiprocessors are a green context's, and so not all.

  bool needs_portable(DType dtype) const { return !hopper || dtype == DType::kFloat32; }
};

// These two throw for what is older than sm_80 or too new for NVRTC. Both heed FOVEATE_PORTABLE.
Target target_of(int device, void* stream);
Target target_named(const std::string& arch);

}  // namespace foveate::cuda
