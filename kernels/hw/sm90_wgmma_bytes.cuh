// The same matmuls in 8 bits: D[64 x N] (+)= A[64 x 32] B[N x 32]^T. Neither can be transposed.
#pragma once

#include "kernels/hw/sm90_wgmma.cuh"

namespace foveate {

using BlocksDescriptor = UnswizzledDescriptor<128>;

#define FOVEATE_BYTES(N, kind, types, flag, operands, ...)                                         \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #N \
               "k32." types " {" FOVEATE_NAMES_##N "}, " operands ";}"                             \
               : FOVEATE_VALUES_##N(kind)                                                          \
               : "r"(u32{accumulate}), "l"(b.bits()), __VA_ARGS__)

#define FOVEATE_INT8_WGMMA(N, flag, matrix, a0, a1, a2, a3)                                       \
  template <class Element, bool kTransposeB, bool kTransposeA>                                    \
  FOVEATE_INLINE void wgmma(int (&d)[N / 2], const u32(&a)[4], MatrixDescriptor b,                \
                            bool accumulate) {                                                    \
    FOVEATE_BYTES(N, "+r", "s32.s8.s8", flag,                                                     \
                  "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #matrix ", p", "r"(a[0]), "r"(a[1]), \
                  "r"(a[2]), "r"(a[3]));                                                          \
  }                                                                                               \
  template <class Element, bool kTransposeB, bool kTransposeA>                                    \
  FOVEATE_INLINE void wgmma(int (&d)[N / 2], MatrixDescriptor a, MatrixDescriptor b,              \
                            bool accumulate) {                                                    \
    FOVEATE_BYTES(N, "+r", "s32.s8.s8", flag, "%" #a0 ", %" #matrix ", p", "l"(a.bits()));        \
  }

#define FOVEATE_E4M3_WGMMA(N, flag, matrix, a0, a1, a2, a3)                                  \
  template <class Element, bool kTransposeB, bool kTransposeA>                               \
    requires(kSame<Element, E4M3Pair>)                                                       \
  FOVEATE_INLINE void wgmma(float (&d)[N / 2], const u32(&a)[4], BlocksDescriptor b,         \
                            bool accumulate) {                                               \
    FOVEATE_BYTES(N, "+f", "f32.e4m3.e4m3", flag,                                            \
                  "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #matrix ", p, 1, 1", "r"(a[0]), \
                  "r"(a[1]), "r"(a[2]), "r"(a[3]));                                          \
  }

FOVEATE_INT8_WGMMA(64, 32, 33, 34, 35, 36, 37)
FOVEATE_INT8_WGMMA(96, 48, 49, 50, 51, 52, 53)
FOVEATE_INT8_WGMMA(128, 64, 65, 66, 67, 68, 69)
FOVEATE_INT8_WGMMA(192, 96, 97, 98, 99, 100, 101)
#define FOVEATE_NAMES_8 "%0,%1,%2,%3"
#define FOVEATE_VALUES_8(c) c(d[0]), c(d[1]), c(d[2]), c(d[3])
FOVEATE_E4M3_WGMMA(8, 4, 5, 6, 7, 8, 9)
FOVEATE_E4M3_WGMMA(16, 8, 9, 10, 11, 12, 13)
FOVEATE_E4M3_WGMMA(32, 16, 17, 18, 19, 20, 21)
FOVEATE_E4M3_WGMMA(48, 24, 25, 26, 27, 28, 29)
FOVEATE_E4M3_WGMMA(64, 32, 33, 34, 35, 36, 37)
FOVEATE_E4M3_WGMMA(80, 40, 41, 42, 43, 44, 45)
FOVEATE_E4M3_WGMMA(96, 48, 49, 50, 51, 52, 53)
FOVEATE_E4M3_WGMMA(112, 56, 57, 58, 59, 60, 61)
FOVEATE_E4M3_WGMMA(128, 64, 65, 66, 67, 68, 69)

template <class Element, bool kTransposeB, bool kTransposeA>
  requires(kSame<Element, E4M3Pair> && !kTransposeB && !kTransposeA)
FOVEATE_INLINE void wgmma(float (&d)[64], MatrixDescriptor a, MatrixDescriptor b, bool accumulate) {
  FOVEATE_BYTES(128, "+f", "f32.e4m3.e4m3", 64, "%66, %65, p, 1, 1", "l"(a.bits()));
}

}  // namespace foveate
