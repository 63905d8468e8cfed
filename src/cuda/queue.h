// One call's hold on a device and a stream.
#pragma once

#include <algorithm>

#include "src/cuda/modules.h"

namespace foveate::cuda {

// One for each worker, unless each block is to take a number of tiles.
inline u32 count_blocks(i64 tasks, int workers, int tiles_per_block) {
  return static_cast<u32>(tiles_per_block > 0 ? ceil_div<i64>(tasks, tiles_per_block)
                                              : std::min<i64>(tasks, workers));
}

// The portable kernels leave it to the hardware to deal out the tasks.
inline int tiles_per_block(const tune::Config& config, const WarpGrid& warps) {
  return config.tiles == 0 && warps.portable() ? 1 : config.tiles;
}

struct Queue {
  const Context& context;
  Target target;
  jit::Stream stream;

  template <class T>
  T* allocate(std::size_t count) const {
    return static_cast<T*>(context.allocate(count * sizeof(T)));
  }

  // Null if `count` is 0.
  template <class T>
  T* zeros(std::size_t count) const {
    if (count == 0) return nullptr;
    T* memory = allocate<T>(count);
    stream.zero(memory, count * sizeof(T));
    return memory;
  }

  SharedSums begin_sums(float* values, i64 count, bool exact) const {
    if (count > 0) stream.zero(values, count * sizeof(float));
    return {values, exact ? zeros<ExactSum>(count) : nullptr, count};
  }
  void finish_sums(const SharedSums& sums) const {
    if (sums.exact != nullptr) {
      launch_utility(&UtilityModule::total, ceil_div<i64>(sums.count, 32), sums);
    }
  }

  // Room for what each split of each row leaves.
  void add_splits(Results& results, i64 rows, int splits) const {
    if (splits == 1) return;
    results.split_statistics = allocate<float>(rows * splits * (2 + results.out.columns));
    results.split_out = results.split_statistics + 2 * rows * splits;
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
