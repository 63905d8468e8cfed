// Memory that the calls on one stream share: a zeroed ticket counter, the plans of masks that
// cannot change, and a little scratch, since a trip to an allocator costs the host as much as a
// launch. The stream's own order keeps one call from overwriting what another reads.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <unordered_map>

#include "src/jit/driver.h"

namespace foveate::cuda {

class StreamMemory {
 public:
  static constexpr std::size_t kLargestPlan = 2304 << 10, kScratchBytes = 1 << 20;

  struct Release {
    void operator()(StreamMemory* memory) const;
  };
  // Hold it until the last kernel that uses the memory is launched.
  using Lease = std::unique_ptr<StreamMemory, Release>;

  // Null during a capture, since a graph may be replayed on any stream. Also while another call
  // holds it, and if memory is short.
  static Lease lease(const jit::Stream& stream, int device);

  explicit StreamMemory(std::byte* memory) : memory_(memory) {}

  u32* tickets() const { return reinterpret_cast<u32*>(memory_); }

  // It lasts as long as the lease. Null if there is no room.
  std::byte* scratch(std::size_t bytes);

  // `fill(memory)` launches what writes the plan, if it is not here already.
  template <class Fill>
  std::byte* plan(const std::string& key, std::size_t bytes, Fill fill) {
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    std::byte* place = room_for_plan(bytes);
    fill(place);
    return plans_[key] = place;
  }

 private:
  static constexpr std::size_t kPlanBytes = 7 << 20, kAlignment = 256;

  std::byte* room_for_plan(std::size_t bytes);

  std::byte* memory_;  // The counter, the plans, and then the scratch.
  std::size_t plans_end_ = kAlignment, scratch_used_ = 0;
  std::unordered_map<std::string, std::byte*> plans_;
  std::atomic_flag leased_;
};

}  // namespace foveate::cuda
