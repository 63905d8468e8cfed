#include "src/cuda/stream_memory.h"

#include <map>
#include <utility>

namespace foveate::cuda {

StreamMemory* StreamMemory::of(const jit::Stream& stream, int device) {
  constexpr std::size_t kMostStreams = 64;
  static std::mutex mutex;
  static auto& streams = *new std::map<std::pair<int, u64>, StreamMemory>;
  if (stream.is_capturing()) return nullptr;
  const std::pair key(device, stream.id());
  const std::lock_guard lock(mutex);
  if (const auto found = streams.find(key); found != streams.end()) return &found->second;
  void* memory = streams.size() < kMostStreams ? jit::allocate_for_good(kBytes) : nullptr;
  if (memory == nullptr) return nullptr;
  stream.zero(memory, sizeof(u32));
  return &streams.try_emplace(key, static_cast<std::byte*>(memory)).first->second;
}

std::byte* StreamMemory::make_room(std::size_t bytes) {
  if (used_ + bytes > kBytes) {
    plans_.clear();
    used_ = kAlignment;
  }
  return memory_ + std::exchange(used_, used_ + round_up(bytes, kAlignment));
}

}  // namespace foveate::cuda
