// Words by which one warp tells others of its progress. Whoever reads a signal sees all that its
// writer had done or seen.
#pragma once

#include "kernels/hw/warp.cuh"

namespace foveate {

FOVEATE_INLINE void signal_to_block(u32& word, u32 value) {
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(&word)), "r"(value)
               : "memory");
}
FOVEATE_INLINE u32 signal_from_block(const u32& word) {
  u32 value;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];"
               : "=r"(value)
               : "r"(shared_address(&word))
               : "memory");
  return value;
}

FOVEATE_INLINE void count_for_grid(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
FOVEATE_INLINE u32 signal_from_grid(const u32* word) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

}  // namespace foveate
