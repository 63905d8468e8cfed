// A stand-in for the NVIDIA driver and NVRTC, so that the launch path runs without a GPU. It is an
// H100 that runs nothing, and whose binaries are their own options and source.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#pragma GCC visibility push(default)
namespace mock {

struct Launch {
  const std::string &kernel, &binary;
  unsigned blocks, threads, shared_bytes, cluster;
  bool starts_early;
  void** arguments;
};

struct Device {
  std::function<void(const Launch&)> on_launch{};
  std::function<void(void* memory, std::size_t bytes)> on_zero{};
  std::function<int(const std::string& binary)> spilled_bytes{};
  bool capturing = false;
};
Device& device();

constexpr const char* kName = "Mock H100";

}  // namespace mock
#pragma GCC visibility pop
