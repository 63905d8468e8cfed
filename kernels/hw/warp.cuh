// Warp-level primitives that every CUDA architecture has.
#pragma once

#include "kernels/base.h"

namespace foveate {

constexpr int kWarpSize = 32;
constexpr u32 kAllLanes = ~0U;

FOVEATE_INLINE int lane_index() { return threadIdx.x % kWarpSize; }

// Tells the compiler that all lanes agree, which frees it to use uniform registers and branches.
// A shuffle waits behind Hopper's matmuls. kAtOnce does not, but needs the value in every lane.
template <bool kAtOnce = false>
FOVEATE_INLINE int uniform(int value) {
  return kAtOnce ? __reduce_or_sync(kAllLanes, value) : __shfl_sync(kAllLanes, value, 0);
}

FOVEATE_INLINE int warp_index() { return uniform(threadIdx.x / kWarpSize); }

FOVEATE_INLINE i64 warp_in_grid() {
  return (i64{blockIdx.x} * blockDim.x + threadIdx.x) / kWarpSize;
}
FOVEATE_INLINE i64 warps_in_grid() { return i64{gridDim.x} * blockDim.x / kWarpSize; }

// Combines `value` over each aligned group of kLanes lanes.
template <int kLanes, class T, class Combine>
FOVEATE_INLINE T reduce_lanes(T value, Combine combine) {
  FOVEATE_UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
    value = combine(value, static_cast<T>(__shfl_xor_sync(kAllLanes, value, distance)));
  }
  return value;
}

template <int kLanes>
FOVEATE_INLINE float max_lanes(float value) {
  return reduce_lanes<kLanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

template <int kLanes, class T>
FOVEATE_INLINE T sum_lanes(T value) {
  return reduce_lanes<kLanes>(value, [](T a, T b) { return a + b; });
}

// Of two lanes that differ in `bit`, the lower ends up with both firsts, the upper with both
// seconds.
template <class T>
FOVEATE_INLINE void transpose_pair(T& first, T& second, int bit) {
  const bool upper = (threadIdx.x & bit) != 0;
  const T other = __shfl_xor_sync(kAllLanes, upper ? first : second, bit);
  first = upper ? other : first, second = upper ? second : other;
}

// The sum over this lane and those before it.
FOVEATE_INLINE u32 running_sum(u32 value) {
  FOVEATE_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const u32 earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

FOVEATE_INLINE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FOVEATE_INLINE int highest_bit(u32 bits) { return 31 - __clz(bits); }
FOVEATE_INLINE u32 lowest_bits(int count) { return __funnelshift_lc(~0U, 0, max(count, 0)); }

FOVEATE_INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A kernel may be launched while the one before it still runs. It must call this before it touches
// global memory; the kernel after it may then start to launch.
FOVEATE_INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// For a kernel that reads before it waits: L1 may hold what ended kernels have overwritten.
FOVEATE_INLINE void forget_cached_lines() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
#endif
}

// With `beside`, the kernel needs nothing of the one just before it, and runs on the
// multiprocessors that that leaves free. Its last block still waits, so that it ends no sooner.
FOVEATE_INLINE void await_earlier_kernels(bool beside) {
  if (!beside || blockIdx.x == gridDim.x - 1) return await_earlier_kernels();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  forget_cached_lines();
#endif
}

}  // namespace foveate
