// Counters by which one thread block tells others of its progress. Whoever reads a count sees all
// that its writers had done or seen.
#pragma once

#include "kernels/base.h"

namespace foveate {

FOVEATE_INLINE void signal(u64* counter, u64 amount) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(counter), "l"(amount) : "memory");
}

FOVEATE_INLINE u64 read_signals(const u64* counter) {
  u64 count;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(count) : "l"(counter) : "memory");
  return count;
}

// Returns the count before.
FOVEATE_INLINE u64 read_signals_and_add(u64* counter, u64 amount) {
  u64 count;
  asm volatile("atom.acquire.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(count)
               : "l"(counter), "l"(amount)
               : "memory");
  return count;
}

}  // namespace foveate
