// Kernels that depend on no user function.
#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/backward.h"
#include "kernels/params/repack.h"
#include "kernels/params/varlen.h"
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
      params.enter(kind, row, lane_index(), kWarpSize);
    }
  }
}

// One warp to each square of 32 x 32 tiles.
extern "C" __global__ void foveate_transpose(const __grid_constant__ TransposeParams params) {
  await_earlier_kernels();
  const Tiling& from = params.plan.tiling;
  const int across = from.words_per_row(), down = from.transposed().words_per_row();
  for (i64 item = warp_in_grid(); item < from.slices() * down * across; item += warps_in_grid()) {
    const i64 slice = item / across / down;
    const int x = item % across, y = item / across % down;
    const u32 row = y * kTilesPerWord + lane_index(), column = x * kTilesPerWord + lane_index();
    TileWord word{}, turned{};
    if (row < from.query_tiles) {
      word = params.plan.words[(slice * from.query_tiles + row) * across + x];
    }
#pragma unroll 4
    for (int bit = 0; bit < kTilesPerWord; ++bit) {
      const TileWord line{__ballot_sync(kAllLanes, word.kept >> bit & 1),
                          __ballot_sync(kAllLanes, word.full >> bit & 1)};
      if (bit == lane_index()) turned = line;
    }
    if (column < from.key_tiles) {
      params.transposed[(slice * from.key_tiles + column) * down + y] = turned;
    }
  }
}

// One warp to each line of the list.
extern "C" __global__ void foveate_list(const __grid_constant__ ListParams params) {
  await_earlier_kernels();
  const u32 width = params.plan.tiling.key_tiles, words = params.plan.tiling.words_per_row();
  for (i64 line = warp_in_grid(); line < params.plan.tiling.rows(); line += warps_in_grid()) {
    const auto word_at = [&](u32 index) { return index < words ? params.listed(line, index) : 0; };
    u32 count = 0, passed = 0;
    for (u32 index = lane_index(); index < words; index += kWarpSize) {
      count += __popc(word_at(index));
    }
    count = sum_lanes<kWarpSize>(count);
    if (lane_index() == 0) params.counts[line] = count;
    int* indices = params.indices + line * width;
    for (u32 first = 0; first < words; first += kWarpSize) {
      const u32 mine = word_at(first + lane_index());
      for (u32 lane = 0; lane < min(kWarpSize, words - first); ++lane) {
        const u32 listed = __shfl_sync(kAllLanes, mine, lane);
        const u32 block = (first + lane) * kTilesPerWord + lane_index();
        const u32 before = passed + __popc(listed & lowest_bits(lane_index()));
        if (block < width) {
          indices[listed >> lane_index() & 1 ? before : count + block - before] = block;
        }
        passed += __popc(listed);
      }
    }
  }
}

// One warp to each row.
extern "C" __global__ void foveate_repack(const __grid_constant__ RepackParams params) {
  await_earlier_kernels();
  const i64 *sizes = params.sizes, *strides = params.strides;
  for (i64 row = warp_in_grid(); row < sizes[0] * sizes[1] * sizes[2]; row += warps_in_grid()) {
    const i64 stream = row / sizes[2];
    const u8* from = params.from + stream / sizes[1] * strides[0] + stream % sizes[1] * strides[1] +
                     row % sizes[2] * strides[2];
    const auto copy = [&]<class Unit>(Unit zero) {
      for (int at = lane_index() * sizeof zero; at < params.row_stride;
           at += kWarpSize * sizeof zero) {
        const int column = at / params.element_bytes;
        const u8* unit = from + column * strides[3] + at % params.element_bytes;
        *reinterpret_cast<Unit*>(params.to + row * params.row_stride + at) =
            column < sizes[3] ? *reinterpret_cast<const Unit*>(unit) : zero;
      }
    };
    params.element_bytes == 1 ? copy(u8{}) : copy(u16{});
  }
}

// One lane to each segment.
extern "C" __global__ void foveate_segment(const __grid_constant__ SegmentParams params) {
  await_earlier_kernels();
  params.write(warp_in_grid() * kWarpSize + lane_index(), warps_in_grid() * kWarpSize);
}

// One lane to each word.
extern "C" __global__ void foveate_any_positive(const __grid_constant__ AnyPositiveParams params) {
  await_earlier_kernels();
  params.search(warp_in_grid() * kWarpSize + lane_index(), warps_in_grid() * kWarpSize);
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
