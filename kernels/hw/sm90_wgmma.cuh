// Warpgroup matrix multiplication: D[64 x N] (+)= A[64 x 16] B[16 x N], asynchronous, in fp32.
#pragma once

#include "kernels/expr/element.h"

namespace foveate {

// Names a shared-memory operand in the 128-byte swizzle, whose 8-row groups lie 1,024 bytes apart.
struct MatrixDescriptor {
  u32 low;  // The other half is constant. Additions in 64 bits would crowd the uniform registers.

  FOVEATE_INLINE static MatrixDescriptor at(u32 address, u32 leading_bytes) {
    return {((address & 0x3ffff) >> 4) + (leading_bytes >> 4 << 16)};
  }
  FOVEATE_INLINE MatrixDescriptor advanced(int bytes) const { return {low + (bytes >> 4)}; }
  FOVEATE_INLINE u64 bits() const { return with_high_half<(1024 >> 4 | 1 << 30)>(); }

  template <u32 kHigh>
  FOVEATE_INLINE u64 with_high_half() const {
    u64 both;
    asm volatile("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "n"(kHigh));
    return both;
  }
};

// Names an operand of dense blocks of 8 rows of 16 bytes. They lie kStride apart along the axis
// that is not summed over, and `leading_bytes` along the other.
template <int kStride>
struct UnswizzledDescriptor : MatrixDescriptor {
  FOVEATE_INLINE u64 bits() const { return with_high_half<(kStride >> 4)>(); }
};

FOVEATE_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FOVEATE_INLINE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
FOVEATE_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Inline PTX takes no lists of variable length, so each N has its own operands and their numbers.
#define FOVEATE_EIGHT(c, i) \
  c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define FOVEATE_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define FOVEATE_NAMES_32 FOVEATE_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FOVEATE_NAMES_48 FOVEATE_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define FOVEATE_NAMES_64 FOVEATE_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define FOVEATE_NAMES_80 FOVEATE_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define FOVEATE_NAMES_96 FOVEATE_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define FOVEATE_NAMES_112 FOVEATE_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define FOVEATE_NAMES_128 FOVEATE_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define FOVEATE_NAMES_144 FOVEATE_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define FOVEATE_NAMES_160 FOVEATE_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define FOVEATE_NAMES_176 FOVEATE_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define FOVEATE_NAMES_192 FOVEATE_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define FOVEATE_NAMES_208 FOVEATE_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define FOVEATE_NAMES_224 FOVEATE_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define FOVEATE_NAMES_240 FOVEATE_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define FOVEATE_NAMES_256 FOVEATE_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define FOVEATE_VALUES_16(c) FOVEATE_EIGHT(c, 0)
#define FOVEATE_VALUES_32(c) FOVEATE_VALUES_16(c), FOVEATE_EIGHT(c, 8)
#define FOVEATE_VALUES_48(c) FOVEATE_VALUES_32(c), FOVEATE_EIGHT(c, 16)
#define FOVEATE_VALUES_64(c) FOVEATE_VALUES_48(c), FOVEATE_EIGHT(c, 24)
#define FOVEATE_VALUES_80(c) FOVEATE_VALUES_64(c), FOVEATE_EIGHT(c, 32)
#define FOVEATE_VALUES_96(c) FOVEATE_VALUES_80(c), FOVEATE_EIGHT(c, 40)
#define FOVEATE_VALUES_112(c) FOVEATE_VALUES_96(c), FOVEATE_EIGHT(c, 48)
#define FOVEATE_VALUES_128(c) FOVEATE_VALUES_112(c), FOVEATE_EIGHT(c, 56)
#define FOVEATE_VALUES_144(c) FOVEATE_VALUES_128(c), FOVEATE_EIGHT(c, 64)
#define FOVEATE_VALUES_160(c) FOVEATE_VALUES_144(c), FOVEATE_EIGHT(c, 72)
#define FOVEATE_VALUES_176(c) FOVEATE_VALUES_160(c), FOVEATE_EIGHT(c, 80)
#define FOVEATE_VALUES_192(c) FOVEATE_VALUES_176(c), FOVEATE_EIGHT(c, 88)
#define FOVEATE_VALUES_208(c) FOVEATE_VALUES_192(c), FOVEATE_EIGHT(c, 96)
#define FOVEATE_VALUES_224(c) FOVEATE_VALUES_208(c), FOVEATE_EIGHT(c, 104)
#define FOVEATE_VALUES_240(c) FOVEATE_VALUES_224(c), FOVEATE_EIGHT(c, 112)
#define FOVEATE_VALUES_256(c) FOVEATE_VALUES_240(c), FOVEATE_EIGHT(c, 120)

#define FOVEATE_TYPED(N, type, flag, operands, ...)                                                \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #N \
               "k16.f32." type "." type " {" FOVEATE_NAMES_##N "}, " operands ";}"                 \
               : FOVEATE_VALUES_##N("+f")                                                          \
               : "r"(u32{accumulate}), "l"(b.bits()), "n"(int{kTransposeB}), __VA_ARGS__)

#define FOVEATE_EITHER_TYPE(N, ...)        \
  if constexpr (kSame<Element, Half>) {    \
    FOVEATE_TYPED(N, "f16", __VA_ARGS__);  \
  } else {                                 \
    FOVEATE_TYPED(N, "bf16", __VA_ARGS__); \
  }

#define FOVEATE_WGMMA(N, flag, matrix, transpose, a0, a1, a2, a3)                                 \
  template <class Element, bool kTransposeB, bool kTransposeA>                                    \
  FOVEATE_INLINE void wgmma(float (&d)[N / 2], const u32(&a)[4], MatrixDescriptor b,              \
                            bool accumulate) {                                                    \
    FOVEATE_EITHER_TYPE(                                                                          \
        N, flag, "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #matrix ", p, 1, 1, %" #transpose,    \
        "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))                                               \
  }                                                                                               \
  template <class Element, bool kTransposeB, bool kTransposeA, class A>                           \
    requires(sizeof(A) == sizeof(MatrixDescriptor))                                               \
  FOVEATE_INLINE void wgmma(float (&d)[N / 2], const A& a, MatrixDescriptor b, bool accumulate) { \
    FOVEATE_EITHER_TYPE(N, flag, "%" #a0 ", %" #matrix ", p, 1, 1, %" #a1 ", %" #transpose,       \
                        "l"(a.bits()), "n"(int{kTransposeA}))                                     \
  }

FOVEATE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
FOVEATE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
FOVEATE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
FOVEATE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
FOVEATE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
FOVEATE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
FOVEATE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
FOVEATE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
FOVEATE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
FOVEATE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
FOVEATE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
FOVEATE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
FOVEATE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
FOVEATE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
FOVEATE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
FOVEATE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace foveate
