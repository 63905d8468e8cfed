// The part of the CUDA driver that Foveate uses.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "kernels/base.h"

namespace foveate::jit {

// The newest major version of CUDA whose code the driver loads, or 0 if there is no driver.
int driver_major();

struct DeviceInfo {
  int major = 0, minor = 0;
  int multiprocessors = 0, shared_bytes = 0;
  i64 cache_bytes = 0;
  void* context = nullptr;  // The primary one, which PyTorch uses too.
  std::string name{};
};
const DeviceInfo& device_info(int device);

// Makes a device current, unless one of its green contexts is: the null stream is then that
// context's. All that follows in this file needs a current device.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool pushed_ = false;
};

struct Kernel {
  void* function = nullptr;
  int threads = 0, shared_bytes = 0;
  bool starts_early = false;  // These two are for sm_90 and later.
  int cluster = 1;
};

// Modules are never unloaded: a CUDA graph may still name their kernels. They belong to the primary
// context, whose green contexts share them.
void* load_module(const std::string& cubin, int device);
Kernel find_kernel(void* module, const char* name, int threads, int shared_bytes = 0);

// Null if there is no room. The memory is never freed.
void* allocate_for_good(std::size_t bytes);
// On the host, at an address that every device can write to.
void* allocate_mapped_for_good(std::size_t bytes);

class Stream {
 public:
  explicit Stream(void* handle) : handle_(handle) {}

  // A kernel that starts early begins before the one ahead of it ends: it must call
  // `await_earlier_kernels`.
  template <class... Arguments>
  void launch(const Kernel& kernel, i64 blocks, const Arguments*... arguments) const {
    const void* pointers[] = {arguments...};
    launch_with(kernel, blocks, pointers);
  }

  void zero(void* memory, std::size_t bytes) const;
  // These two wait for the device.
  void wait() const;
  void read(void* to, const void* from, std::size_t bytes) const;

  // What its kernels can use, if it is of a green context. Otherwise 0.
  int green_multiprocessors() const;

  bool is_capturing() const;
  u64 id() const;  // Unlike the handle, never used again.

 private:
  void launch_with(const Kernel& kernel, i64 blocks, const void** arguments) const;

  void* handle_;
};

// A TMA descriptor for 16-bit elements in the 128-byte swizzle. Axes go from innermost outward.
struct TiledTensor {
  void* data;
  std::array<u64, 4> sizes;
  std::array<u64, 3> byte_strides;
  std::array<u32, 4> box;

  bool operator==(const TiledTensor&) const = default;
};
void encode_tensor_map(void* map, const TiledTensor& tensor);

}  // namespace foveate::jit
