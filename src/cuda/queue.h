// One call's hold on a device and a stream.
#pragma once

#include <algorithm>
#include <optional>

#include "foveate/context.h"
#include "src/cuda/modules.h"
#include "src/cuda/scratch.h"
#include "src/cuda/stream_memory.h"

namespace foveate::cuda {

// One for each worker, unless each block is to take a number of tiles.
inline u32 count_blocks(i64 tasks, int workers, int tiles_per_block) {
  return static_cast<u32>(tiles_per_block > 0 ? ceil_div<i64>(tasks, tiles_per_block)
                                              : std::min<i64>(tasks, workers));
}

// For what each split of each row leaves: its maximum, its sum and its columns.
inline Room<float> reserve_splits(ScratchLayout& scratch, i64 rows, int splits, int columns) {
  return scratch.reserve<float>(splits == 1 ? 0 : rows * splits * (2 + columns));
}
inline void set_splits(Results& results, float* memory, i64 rows, int splits) {
  if (splits > 1) results.split_statistics = memory, results.split_out = memory + 2 * rows * splits;
}

struct Queue {
  const Context& context;
  std::optional<jit::DeviceScope> scope;
  Target target;
  jit::Stream stream;

  // With `arch` it has a target alone, and no device.
  explicit Queue(const Context& context, const std::string& arch = {})
      : context(context), stream(context.stream) {
    if (arch.empty()) scope.emplace(context.device);
    target = arch.empty() ? target_of(context.device, context.stream) : target_named(arch);
  }

  // It may be null.
  StreamMemory* stream_memory() const {
    if (!lease_) lease_ = StreamMemory::lease(stream, target.device);
    return lease_->get();
  }

  // A counter that is zero, and must be left so.
  u32* tickets() const {
    const StreamMemory* shared = stream_memory();
    return shared != nullptr ? shared->tickets() : zeros<u32>(1);
  }

  // It lasts as long as the queue.
  template <class T>
  T* allocate(std::size_t count) const {
    const std::size_t bytes = count * sizeof(T);
    StreamMemory* shared = bytes <= StreamMemory::kScratchBytes ? stream_memory() : nullptr;
    void* memory = shared != nullptr ? shared->scratch(bytes) : nullptr;
    return static_cast<T*>(memory != nullptr ? memory : context.allocate(bytes));
  }

  Scratch take(const ScratchLayout& layout) const {
    return Scratch(layout.bytes() > 0 ? allocate<std::byte>(layout.bytes()) : nullptr);
  }

  template <class T>
  T* zeros(std::size_t count) const {
    return zero(allocate<T>(count), count);
  }

  // It may be null.
  template <class T>
  T* zero(T* memory, std::size_t count) const {
    if (memory != nullptr && count > 0) stream.zero(memory, count * sizeof(T));
    return memory;
  }

  // With `exact`, they are repeatable.
  SharedSums begin_sums(float* values, i64 count, ExactSum* exact) const {
    return {zero(values, count), zero(exact, count), count};
  }
  void finish_sums(const SharedSums& sums) const {
    if (sums.exact != nullptr) {
      launch_utility(&UtilityModule::total, ceil_div<i64>(sums.count, 32), sums);
    }
  }

  // A utility kernel gives each item a warp, and loops over those that the grid does not cover.
  template <class Params>
  void launch_utility(jit::Kernel UtilityModule::* kernel, i64 items, const Params& params) const {
    constexpr i64 kMostBlocks = 1 << 16;
    const i64 blocks = std::min(ceil_div<i64>(items, kUtilityWarps), kMostBlocks);
    if (blocks > 0) stream.launch((*utility_module(target)).*kernel, blocks, &params);
  }

 private:
  mutable std::optional<StreamMemory::Lease> lease_;  // Taken when it is first needed.
};

}  // namespace foveate::cuda
