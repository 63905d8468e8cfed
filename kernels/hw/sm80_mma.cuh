// One warp's matrix multiplication, D[16 x 8] += A B in fp32, and the loads of its operands.
#pragma once

#include "kernels/expr/element.h"

namespace foveate {

FOVEATE_INLINE void load_matrices(u32 (&to)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

FOVEATE_INLINE void load_matrices_transposed(u32 (&to)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

#define FOVEATE_MMA(shape, type)                                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// The depth is 16 or, for float, 8 in tf32.
template <class Element>
FOVEATE_INLINE void mma(float* d, const u32 (&a)[4], const u32* b) {
  if constexpr (kSame<Element, Half>) {
    FOVEATE_MMA("m16n8k16", "f16");
  } else if constexpr (kSame<Element, BFloat16>) {
    FOVEATE_MMA("m16n8k16", "bf16");
  } else {
    FOVEATE_MMA("m16n8k8", "tf32");
  }
}
#undef FOVEATE_MMA

// To nearest, where the tensor cores would cut the low bits off. `cvt` takes twice the
// instructions, to keep a NaN.
FOVEATE_INLINE u32 round_to_tf32(float x) { return (bit_cast<u32>(x) + 0x1000) & ~0x1FFFU; }

}  // namespace foveate
