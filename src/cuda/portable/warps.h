#pragma once

#include <algorithm>

#include "kernels/params/walk.h"
#include "src/common/dtype.h"
#include "src/cuda/target.h"

namespace foveate::cuda::portable {

// Each of this many threads of a multiprocessor may have all the registers that a thread can.
constexpr int kMostThreads = 256, kMostRegisters = 256;

// For results of this many columns. A warp keeps a slice of them, which must fit its registers.
inline WarpGrid warps_for(DType dtype, int columns, int down, int strips = 1) {
  constexpr int kBytesPerSlice = 512;
  const int bytes = size_of(dtype);
  return {down, strips, ceil_div(columns * bytes, kBytesPerSlice), bytes};
}

template <class Shape>
bool block_fits(const Shape& shape, const Target& target) {
  return shape.threads() <= kMostThreads && shape.shared_bytes() <= target.shared_bytes;
}

template <class Shape>
int blocks_that_fit(const Shape& shape, const Target& target) {
  const int by_memory = (target.shared_bytes + kReservedBytesPerBlock) /
                        (shape.shared_bytes() + kReservedBytesPerBlock);
  return std::max(1, std::min(kMostThreads / shape.threads(), by_memory));
}

// The larger of two shapes, unless that leaves room for fewer blocks.
template <class Shape>
Shape if_room(const Shape& larger, const Shape& shape, const Target& target) {
  const bool has_room = block_fits(larger, target) &&
                        blocks_that_fit(larger, target) == blocks_that_fit(shape, target);
  return has_room ? larger : shape;
}

// In fp32, it copies the tiles that a task keeps.
template <class Shape>
Shape copying_if_room(const Shape& shape, const Target& target) {
  Shape copying = shape;
  copying.warps.copies_floats = int{shape.warps.element_bytes == 4};
  return if_room(copying, shape, target);
}

}  // namespace foveate::cuda::portable
