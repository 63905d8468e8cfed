// From e4m3 to a matmul's elements. Each of them holds every e4m3 value exactly.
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

}  // namespace foveate
