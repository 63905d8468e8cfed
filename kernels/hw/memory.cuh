// Copies, loads, stores and additions that a single thread starts.
#pragma once

#include "kernels/hw/warp.cuh"

namespace foveate {

// Constant offsets from the result become immediates. Else each may get a register of its own.
template <class T>
FOVEATE_INLINE T* as_base(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// 16 bytes to shared memory: those at `from`, or zeros without a look at it.
FOVEATE_INLINE void start_copy(u32 to, const void* from, bool zeros) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(
          to),
      "l"(from), "r"(u32{zeros})
      : "memory");
}
FOVEATE_INLINE void start_copy(float& to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&to)), "l"(from)
               : "memory");
}
FOVEATE_INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

FOVEATE_INLINE void prefetch_line(const void* at) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}
FOVEATE_INLINE void prefetch_for_block(const void* at) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(at));
}

// These three are for data that this multiprocessor will not meet again.
FOVEATE_INLINE uint4 load_once(const void* from) {
  uint4 four;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w)
               : "l"(from));
  return four;
}
FOVEATE_INLINE uint2 load_pair_once(const void* from) {
  uint2 two;
  asm volatile("ld.global.L1::no_allocate.v2.b32 {%0, %1}, [%2];"
               : "=r"(two.x), "=r"(two.y)
               : "l"(from));
  return two;
}
FOVEATE_INLINE void store_once(void* to, u32 low, u32 high) {
  asm volatile("st.global.cs.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(low), "r"(high));
}

// Those of two elements that are among the first `count`, and zeros for the others.
FOVEATE_INLINE u32 load_pair(const u16* from, int count) {
  u32 pair = 0;
  asm volatile(
      "{.reg .pred two, one; setp.gt.s32 two, %2, 1; setp.eq.s32 one, %2, 1;"
      "@two ld.global.b32 %0, [%1]; @one ld.global.u16 %0, [%1];}"
      : "+r"(pair)
      : "l"(from), "r"(count));
  return pair;
}

// From L2, where other multiprocessors' writes are.
template <int kCount>
FOVEATE_INLINE void load_latest(const float* from, float* to) {
  if constexpr (kCount == 1) {
    asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(*to) : "l"(from) : "memory");
  } else {
    static_assert(kCount == 4);
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])
                 : "l"(from)
                 : "memory");
  }
}

FOVEATE_INLINE void store_global(float* to, float4 four) {
  asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(four.x), "f"(four.y),
               "f"(four.z), "f"(four.w));
}
FOVEATE_INLINE uint2 load_shared_pair(u32 from) {
  uint2 two;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(two.x), "=r"(two.y)
               : "r"(from)
               : "memory");
  return two;
}
FOVEATE_INLINE void store_shared(u32 to, uint4 four) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(four.x), "r"(four.y),
               "r"(four.z), "r"(four.w)
               : "memory");
}

// Atomic, and without a branch.
FOVEATE_INLINE void count_if(bool holds, u32 shared_counter) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %1, 0; @p red.shared.add.u32 [%0], 1;}" ::"r"(shared_counter),
      "r"(u32{holds})
      : "memory");
}

// Atomic, in global memory.
FOVEATE_INLINE void add_to(float* to, float amount) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(amount));
}
FOVEATE_INLINE void add_to(i64* to, i64 amount) {
  asm volatile("red.global.add.u64 [%0], %1;" ::"l"(to), "l"(amount));
}
// Several at once need sm_90.
template <int kCount>
FOVEATE_INLINE void add_to(float* to, const float* amounts) {
  if constexpr (kCount == 1) {
    add_to(to, *amounts);
  } else if constexpr (kCount == 2) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(amounts[0]),
                 "f"(amounts[1]));
  } else {
    static_assert(kCount == 4);
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(amounts[0]),
                 "f"(amounts[1]), "f"(amounts[2]), "f"(amounts[3]));
  }
}

}  // namespace foveate
