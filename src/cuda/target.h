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
};

// These two throw unless it is a Hopper.
Target target_of(int device);
Target target_named(const std::string& arch);

void refuse_float32(const char* name, DType dtype);

}  // namespace foveate::cuda
