// One call's hold on a device and a stream.
#pragma once

#include <algorithm>
#include <optional>

#include "src/cuda/modules.h"
#include "src/cuda/scratch.h"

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

  // For what is no part of a prepared launch.
  template <class T>
  T* allocate(std::size_t count) const {
    return static_cast<T*>(context.allocate(count * sizeof(T)));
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
};

}  // namespace foveate::cuda
