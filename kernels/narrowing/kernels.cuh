// Makes the copies of params/narrowing.h, in three launches. The generated source defines Element
// and kShape in namespace `instance`, and then includes this file.
#pragma once

#include "kernels/narrowing/tiles.cuh"

namespace foveate::instance {

using Stored = Choose<kShape.e4m3_keys, Float8E4M3, Element>;

extern "C" __global__ void __launch_bounds__(kSampledKeys* kWarpSize)
    foveate_sample_keys(const __grid_constant__ NarrowingParams params) {
  await_earlier_kernels();
  sample_stream<kShape, Stored>(params, blockIdx.x);
}

// With pages, only the device knows how many tiles there are.
extern "C" __global__ void __launch_bounds__(kShape.tile_threads(),
                                             kShape.tile_threads() * kShape.lanes() > 1024 ? 1 : 2)
    foveate_narrow_keys(const __grid_constant__ NarrowingParams params) {
  __shared__ TileSizes<kShape> sizes;
  await_earlier_kernels();
  if constexpr (kShape.paged) {
    const int tiles = params.to.streams[params.streams].first / kShape.tile_keys;
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      narrow_tile<kShape, Stored>(params, tile * kShape.tile_keys, sizes);
      __syncthreads();
    }
  } else {
    narrow_tile<kShape, Stored>(params, blockIdx.x * kShape.tile_keys, sizes);
  }
}

extern "C" __global__ void __launch_bounds__(kQueryThreads, 4)
    foveate_narrow_queries(const __grid_constant__ NarrowingParams params) {
  await_earlier_kernels();
  const u32 heads = params.heads, queries = params.queries;
  const u32 number = blockIdx.x * (kQueryThreads / kShape.lanes()) + threadIdx.x / kShape.lanes(),
            batch = number / (heads * queries), within = number % (heads * queries);
  // Warps that run together read what lies together.
  const bool by_token = params.query.strides[1] < params.query.strides[2];
  const u32 head = by_token ? within % heads : within / queries,
            query = by_token ? within / heads : within % queries;
  Segment segment{};
  if (batch < params.batches) {
    segment = kShape.paged ? params.varlen.segments[batch]
                           : Segment{static_cast<int>(batch), 0, params.queries};
  }
  const bool real = query < segment.queries;
  if (!__any_sync(kAllLanes, real)) return;

  const int row = segment.first_row + query;
  const i64 stream = params.to.stream_of(segment.request, head / (heads / params.key_heads));
  RowPart<kShape, Element> loaded;
  loaded.load(real ? params.query.row<Element>(segment.request, head, row) : nullptr);
  RotatedPart<kShape> part;
  float shift = 0;
  loaded.beside(params.centres + stream * kShape.key_columns(),
                [&](int i, float entry, float centre) {
                  part.values[i] = entry, shift = fmaf(entry, centre, shift);
                });
  shift = sum_lanes<kShape.lanes()>(shift);
  const float scale = part.scale_for(part.rotate());
  if (!real) return;
  const i64 place = params.varlen.lse_index(segment.request, head, row);
  part.store(params.query_bytes + place * kShape.key_columns(), scale);
  if (loaded.part() == 0) params.to.query_terms[place] = {scale / kRotatedColumns, shift};
}

}  // namespace foveate::instance
