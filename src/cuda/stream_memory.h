// What calls on one stream leave for the next: a zeroed ticket counter, and the plans of masks
// that read no tensor. The stream's own order keeps one call from overwriting what another reads.
#pragma once

#include <cstddef>
#include <mutex>
#include <string>
#include <unordered_map>

#include "src/jit/driver.h"

namespace foveate::cuda {

class StreamMemory {
 public:
  static constexpr std::size_t kLargestPlan = 256 << 10;

  // Null during a capture, since a graph may be replayed on any stream, and if memory is short.
  static StreamMemory* of(const jit::Stream& stream, int device);

  explicit StreamMemory(std::byte* memory) : memory_(memory) {}

  u32* tickets() const { return reinterpret_cast<u32*>(memory_); }

  // Hold this from asking for a plan until the kernel that reads it is launched.
  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  // `fill(memory)` launches what writes the plan, if it is not here already.
  template <class Fill>
  std::byte* plan(const std::string& key, std::size_t bytes, Fill fill) {
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    std::byte* place = make_room(bytes);
    fill(place);
    return plans_[key] = place;
  }

 private:
  static constexpr std::size_t kBytes = 1 << 20, kAlignment = 256;

  std::byte* make_room(std::size_t bytes);

  std::byte* memory_;
  std::size_t used_ = kAlignment;  // The counter comes first.
  std::unordered_map<std::string, std::byte*> plans_;
  std::mutex mutex_;
};

}  // namespace foveate::cuda
