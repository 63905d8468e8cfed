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
  int shared_bytes;            // The most that a block can have.
  bool portable_only = false;  // Under FOVEATE_PORTABLE.
  bool green = false;          // Whether the multiprocessors are a green context's, and so not all.

  bool operator==(const Target&) const = default;
};

// These two throw for what is older than sm_80 or too new for NVRTC. Both heed FOVEATE_PORTABLE.
Target target_of(int device, void* stream);  // The device must be current.
Target target_named(const std::string& arch);

}  // namespace foveate::cuda
