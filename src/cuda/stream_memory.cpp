#include "src/cuda/stream_memory.h"

#include <map>
#include <mutex>
#include <utility>

namespace foveate::cuda {

StreamMemory::Lease StreamMemory::lease(const jit::Stream& stream, int device) {
  constexpr std::size_t kMostStreams = 64;
  static std::mutex mutex;
  static auto& streams = *new std::map<std::pair<int, u64>, StreamMemory>;
  if (stream.is_capturing()) return nullptr;
  const std::pair key(device, stream.id());
  const std::lock_guard lock(mutex);
  auto found = streams.find(key);
  if (found == streams.end()) {
    if (streams.size() == kMostStreams) return nullptr;
    void* memory = jit::allocate_for_good(kPlanBytes + kScratchBytes);
    if (memory == nullptr) return nullptr;
    stream.zero(memory, sizeof(u32));
    found = streams.try_emplace(key, static_cast<std::byte*>(memory)).first;
  }
  return Lease(found->second.leased_.test_and_set() ? nullptr : &found->second);
}

void StreamMemory::Release::operator()(StreamMemory* memory) const {
  memory->scratch_used_ = 0;
  memory->leased_.clear();
}

std::byte* StreamMemory::scratch(std::size_t bytes) {
  if (scratch_used_ + bytes > kScratchBytes) return nullptr;
  return memory_ + kPlanBytes +
         std::exchange(scratch_used_, scratch_used_ + round_up(bytes, kAlignment));
}

std::byte* StreamMemory::room_for_plan(std::size_t bytes) {
  if (plans_end_ + bytes > kPlanBytes) {
    plans_.clear();
    plans_end_ = kAlignment;
  }
  return memory_ + std::exchange(plans_end_, plans_end_ + round_up(bytes, kAlignment));
}

}  // namespace foveate::cuda
