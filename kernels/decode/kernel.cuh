// Attention for short requests, on every GPU. Memory is its bound, so `mma.sync` is fast enough.
// The generated source defines Element, kShape, Mask and Score in namespace `instance`, and then
// includes this file.
#pragma once

#include "kernels/decode/consumer.cuh"
#include "kernels/decode/loader.cuh"

namespace foveate::instance {

// The blocks of one share are neighbours, so that all heads of a page are read at the same time.
extern "C" __global__ void __launch_bounds__(kDecodeThreads, kShape.blocks_per_sm)
    foveate_decode(const __grid_constant__ DecodeParams params, const __grid_constant__ Mask mask,
                   const __grid_constant__ Score score) {
  extern __shared__ __align__(DecodeShape::kLine) u8 memory[];
  Storage& storage = *reinterpret_cast<Storage*>(memory);
  if (threadIdx.x == 0) storage.ring.init(kDecodeWarps, kDecodeLoaders * (kWarpSize + 1));
  __syncthreads();
  if (const int warp = warp_index(); warp < kDecodeWarps) {
    await_earlier_kernels();
    Consumer(params, score, storage, warp).run();
  } else {
    Loader loader(params, mask, storage, warp - kDecodeWarps);
    await_earlier_kernels();
    loader.run();
  }
}

}  // namespace foveate::instance
