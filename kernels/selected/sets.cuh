// Turns the user's lists into sets. A warp marks a list's blocks in a bitmap, and reads them back
// in order. If the blocks are more than the bitmap holds, it does so for each stretch that has one.
#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/selected.h"

namespace foveate {

constexpr u32 kSetWords = 1024, kNoBlock = ~0U;

// Marks the blocks of the stretch from `first` on. Returns the least that lies beyond it.
FOVEATE_INLINE u32 mark_blocks(const SetsParams& params, SetsParams::List list, u32 first,
                               u32* bitmap) {
  constexpr int kAtOnce = 8;
  const u32 count = params.sets.count;
  u32 beyond = kNoBlock;
  const auto read = [&](u32 entry) -> u32 {
    return entry < count ? params.lists.block(list.start, entry, list.blocks) : kNoBlock;
  };
  const auto mark = [&](u32 block) {
    if (block < first) return;
    if (block - first < 32 * kSetWords) {
      atomicOr(bitmap + (block - first) / 32, 1U << (block - first) % 32);
    } else {
      beyond = min(beyond, block);
    }
  };
  if (count <= kWarpSize) {
    mark(read(lane_index()));
  } else {
    for (u32 entry = lane_index(); entry < count; entry += kAtOnce * kWarpSize) {
      u32 blocks[kAtOnce];
      FOVEATE_UNROLL for (int i = 0; i < kAtOnce; ++i) blocks[i] = read(entry + i * kWarpSize);
      FOVEATE_UNROLL for (const u32 block : blocks) mark(block);
    }
  }
  return __reduce_min_sync(kAllLanes, beyond);
}

// Returns how many it wrote.
FOVEATE_INLINE u32 write_marked(const u32* bitmap, u32 words, u32 first, int* to) {
  u32 written = 0;
  for (u32 start = 0; start < words; start += kWarpSize) {
    const u32 word = start + lane_index();
    u32 bits = word < words ? bitmap[word] : 0;
    if (!__any_sync(kAllLanes, bits != 0)) continue;
    const u32 through = running_sum(__popc(bits));
    for (u32 at = written + through - __popc(bits); bits != 0; bits &= bits - 1) {
      to[at++] = first + 32 * word + __ffs(bits) - 1;
    }
    written += __shfl_sync(kAllLanes, through, kWarpSize - 1);
  }
  return written;
}

extern "C" __global__ void __launch_bounds__(kSetsThreads)
    foveate_sets(const __grid_constant__ SetsParams params) {
  __shared__ u32 bitmaps[kSetsThreads / kWarpSize][kSetWords];
  await_earlier_kernels();
  const i64 number = warp_in_grid();
  if (number >= params.sets.sets()) return;
  u32* bitmap = bitmaps[threadIdx.x / kWarpSize];
  const SetsParams::List list = params.list(number);
  int* to = params.sets.blocks + number * params.sets.count;
  u32 length = 0;
  for (u32 first = 0; first != kNoBlock;) {
    const u32 words = min(ceil_div<u32>(list.blocks - first, 32), kSetWords);
    for (u32 word = lane_index(); word < words; word += kWarpSize) bitmap[word] = 0;
    __syncwarp();
    const u32 next = mark_blocks(params, list, first, bitmap);
    __syncwarp();
    length += write_marked(bitmap, words, first, to + length);
    first = next;
  }
  for (u32 at = length + lane_index(); at < params.sets.count; at += kWarpSize) to[at] = -1;
  if (lane_index() == 0) params.sets.lengths[number] = length;
}

}  // namespace foveate
