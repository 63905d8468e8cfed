// One call's hold on a device and a stream.
#pragma once

#include <algorithm>

#include "src/cuda/modules.h"

namespace foveate::cuda {

struct Queue {
  const Context& context;
  Target target;
  jit::Stream stream;

  template <class T>
  T* allocate(std::size_t count) const {
    return static_cast<T*>(context.allocate(count * sizeof(T)));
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
