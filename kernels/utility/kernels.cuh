// Kernels that depend on no user function.
#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/backward.h"
#include "kernels/params/repack.h"
#include "kernels/utility/balance.cuh"

namespace foveate {

// One warp to each row of blocks. A block that is listed twice is full.
extern "C" __global__ void foveate_tabulate(const __grid_constant__ TabulateParams params) {
  await_earlier_kernels();
  const int blocks = params.tiling.key_tiles;
  for (i64 row = warp_in_grid(); row < params.tiling.rows(); row += warps_in_grid()) {
    for (u32 block = lane_index(); block < blocks; block += kWarpSize) {
      params.table[row * blocks + block] = kUnlisted;
    }
    for (int kind = 0; kind < 2; ++kind) {
      __syncwarp();
      const bool valid = params.enter(kind, row, lane_index(), kWarpSize);
      if (!valid && params.bad_entry != nullptr) *params.bad_entry = 1;
    }
  }
}

// One warp to each line of the list.
extern "C" __global__ void foveate_list(const __grid_constant__ ListParams params) {
  await_earlier_kernels();
  const u32 width = params.width();
  const i64 lines = params.plan.tiling.slices() * params.lines();
  for (i64 line = warp_in_grid(); line < lines; line += warps_in_grid()) {
    int written = 0;
    for (int pass = 0; pass < 2; ++pass) {
      for (u32 first = 0; first < width; first += kWarpSize) {
        const u32 block = first + lane_index();
        const bool now = block < width && params.holds(line, block) == (pass == 0);
        const u32 lanes = __ballot_sync(kAllLanes, now);
        const int slot = written + __popc(lanes & lowest_bits(lane_index()));
        if (now) params.indices[line * width + slot] = block;
        written += __popc(lanes);
      }
      if (pass == 0 && lane_index() == 0) params.counts[line] = written;
    }
  }
}

// One warp to each row.
extern "C" __global__ void foveate_repack(const __grid_constant__ RepackParams params) {
  await_earlier_kernels();
  const i64 *sizes = params.sizes, *strides = params.strides;
  for (i64 row = warp_in_grid(); row < sizes[0] * sizes[1] * sizes[2]; row += warps_in_grid()) {
    const i64 stream = row / sizes[2];
    const u16* from = params.from + stream / sizes[1] * strides[0] +
                      stream % sizes[1] * strides[1] + row % sizes[2] * strides[2];
    for (int column = lane_index(); column < sizes[3]; column += kWarpSize) {
      params.to[row * params.row_stride + column] = from[column * strides[3]];
    }
  }
}

// One lane to each entry.
extern "C" __global__ void foveate_total(const __grid_constant__ SharedSums params) {
  await_earlier_kernels();
  for (i64 at = warp_in_grid() * kWarpSize + lane_index(); at < params.count;
       at += warps_in_grid() * kWarpSize) {
    params.values[at] += params.exact[at].total();
  }
}

}  // namespace foveate
