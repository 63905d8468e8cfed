// From e4m3 to a matmul's elements, each of which holds every e4m3 value exactly, and back.
#pragma once

#include "kernels/tile/register_tile.cuh"

namespace foveate {

template <class Element>
FOVEATE_INLINE u32 widen_two(u16 two) {
#if __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(two));
  if constexpr (kSame<Element, Half>) return halves;
  return pack_pair<Element>(half_of_pair<Half>(halves, 0), half_of_pair<Half>(halves, 1));
#else
  return pack_pair<Element>(decode(Float8E4M3{static_cast<u8>(two)}),
                            decode(Float8E4M3{static_cast<u8>(two >> 8)}));
#endif
}

template <class Element>
FOVEATE_INLINE uint4 widen_eight(u32 low, u32 high) {
  return {widen_two<Element>(low), widen_two<Element>(low >> 16), widen_two<Element>(high),
          widen_two<Element>(high >> 16)};
}

// As many as fill 16 bytes.
template <class Element>
FOVEATE_INLINE uint4 widen_chunk(const u8* from) {
  if constexpr (kSame<Element, float>) {
    const u32 four = *reinterpret_cast<const u32*>(from);
    const auto at = [&](int i) {
      return bit_cast<u32>(decode(Float8E4M3{static_cast<u8>(four >> 8 * i)}));
    };
    return {at(0), at(1), at(2), at(3)};
  } else {
    const uint2 eight = *reinterpret_cast<const uint2*>(from);
    return widen_eight<Element>(eight.x, eight.y);
  }
}

// It needs sm_89, and saturates.
FOVEATE_INLINE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 four;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// The same, of numbers that are to be the bytes themselves. They are rounded, and clamped at 0.
FOVEATE_INLINE u32 pack_codes(float a, float b, float c, float d) {
  u32 four;
  asm("{.reg .s32 a, b, c, d, high; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;"
      "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4; cvt.pack.sat.u8.s32.b32 high, d, c, 0;"
      "cvt.pack.sat.u8.s32.b32 %0, b, a, high;}"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

}  // namespace foveate
