// What a call borrows from its caller, and what the process shares.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "foveate/error.h"
#include "foveate/tensor.h"

namespace foveate {

namespace tune {
struct Steering;
}
class StepPlans;

struct Context {
  int device = kCpu;
  void* stream = nullptr;
  int threads = 1;
  // Memory on `device`, aligned to 64 bytes. It may be freed, in stream order, after the call.
  std::function<void*(std::size_t bytes)> allocate = [](std::size_t) -> void* {
    throw ValueError("this call needs scratch memory, so Context::allocate must be set");
  };
  tune::Steering* steering = nullptr;  // Private to the tuner.
  // If it is set, work on the CPU calls it on the calling thread, between tasks and at most ten
  // times a second. What it throws ends the call, with the results unfinished.
  std::function<void()> poll{};
  StepPlans* step = nullptr;  // Private to the back end for vLLM.
};

struct Stats {
  std::int64_t compiles;    // GPU kernels compiled.
  std::int64_t disk_loads;  // GPU kernels read from the cache folder instead.
  double compile_seconds;
};
Stats stats();

// Folders to search for NVRTC before the system's. It must precede the first compilation. Of the
// major versions that the driver can load, `cuda_major` comes first, and then the newest.
void set_nvrtc_folders(std::vector<std::string> folders, int cuda_major = 0);
std::string nvrtc_version();
std::string cache_folder();

// The CPU kernels that this processor can run, best first.
std::vector<std::string> cpu_instruction_sets();

}  // namespace foveate
