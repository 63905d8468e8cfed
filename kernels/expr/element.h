// The formats that tensors store, the types that hold them in arithmetic, and the conversions.
#pragma once

#include "kernels/base.h"

namespace foveate {

struct Half {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};
struct Float8E4M3 {
  u8 bits;
};
constexpr float kLargestE4M3 = 448;
// In the place of one 16-bit element, so that tiles and matmuls keep their sizes in bytes.
struct E4M3Pair {
  u16 bits;
};
struct Int8Pair {
  u16 bits;
};
struct Float8E5M2 {
  u8 bits;
};

FOVEATE_INLINE float decode(BFloat16 x) { return bit_cast<float>(u32{x.bits} << 16); }

FOVEATE_INLINE float decode(Half x) {
#ifdef __CUDACC_RTC__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
  return value;
#else
  const u32 magnitude = x.bits & 0x7fffU;
  const u32 rebias = magnitude >= 0x7c00U ? 224U << 23 : 112U << 23;
  const float subnormal = static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F;
  const u32 bits = magnitude < 0x400U ? bit_cast<u32>(subnormal) : (magnitude << 13) + rebias;
  return bit_cast<float>(bits | (x.bits & 0x8000U) << 16);
#endif
}

FOVEATE_INLINE float decode(Float8E5M2 x) { return decode(Half{static_cast<u16>(x.bits << 8)}); }

FOVEATE_INLINE float decode(Float8E4M3 x) {
  const u32 magnitude = x.bits & 0x7fU;
  const u32 as_half = magnitude == 0x7fU ? 0x7e00U : magnitude << 7;
  return decode(Half{static_cast<u16>(as_half | (x.bits & 0x80U) << 8)}) * 256.F;
}

template <class Stored>
FOVEATE_INLINE auto decode(Stored x) {
  if constexpr (Real<Stored> || kSame<Stored, bool>) {
    return x;
  } else if constexpr (sizeof(Stored) < 4 || kSame<Stored, int>) {
    return static_cast<int>(x);
  } else {
    return static_cast<i64>(x);
  }
}

// One of bool, int, i64, float and double.
template <class Stored>
using Held = decltype(decode(Stored{}));

// Rounds to nearest, ties to even.
template <class Stored>
FOVEATE_INLINE Stored encode(float x) {
  if constexpr (kSame<Stored, float>) {
    return x;
  } else {
#ifdef __CUDACC_RTC__
    Stored result;
    if constexpr (kSame<Stored, Half>) {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
    } else {
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
    }
    return result;
#else
    const u32 bits = bit_cast<u32>(x);
    if constexpr (kSame<Stored, BFloat16>) {
      return {static_cast<u16>(x != x ? 0x7fc0U : (bits + 0x7fffU + (bits >> 16 & 1)) >> 16)};
    } else {
      const u32 magnitude = bits & 0x7fffffffU;
      // Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding.
      const u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
      const u32 normal = (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1)) >> 13;
      const u32 rounded = magnitude < 113U << 23 ? subnormal : lesser(normal, 0x7c00U);
      return {static_cast<u16>((x != x ? 0x7e00U : rounded) | (bits >> 16 & 0x8000U))};
    }
#endif
  }
}

// `x.to(Stored)`. A float that no int64 holds saturates and NaN gives 0, on every device.
template <class Stored, class From>
FOVEATE_INLINE Held<Stored> convert(From x) {
  if constexpr (kSame<Stored, bool>) {
    return x != From{};
  } else if constexpr (Real<Stored>) {
    return static_cast<Stored>(x);
  } else if constexpr (Real<Held<Stored>>) {
    return decode(encode<Stored>(static_cast<float>(x)));
  } else if constexpr (Real<From>) {
    constexpr i64 kLargest = 0x7fffffffffffffff;
    const From limit = 0x1p63F;
    const i64 beyond = x >= limit ? kLargest : (x < 0 ? -kLargest - 1 : 0);
    return decode(static_cast<Stored>(x > -limit && x < limit ? static_cast<i64>(x) : beyond));
  } else {
    return decode(static_cast<Stored>(x));
  }
}

template <class Stored>
FOVEATE_INLINE Held<Stored> load_element(const Stored* at) {
#ifdef __CUDACC_RTC__
  // Not volatile, so that the equal loads of an unrolled tile merge. Not `.nc`, which ptxas may
  // move above the wait for the kernel that writes the tensor.
  if constexpr (sizeof(Stored) == 8) {
    u64 bits;
    asm("ld.global.b64 %0, [%1];" : "=l"(bits) : "l"(at));
    return decode(bit_cast<Stored>(bits));
  } else {
    u32 bits;
    if constexpr (sizeof(Stored) == 4) asm("ld.global.b32 %0, [%1];" : "=r"(bits) : "l"(at));
    if constexpr (sizeof(Stored) == 2) asm("ld.global.u16 %0, [%1];" : "=r"(bits) : "l"(at));
    if constexpr (sizeof(Stored) == 1) asm("ld.global.u8 %0, [%1];" : "=r"(bits) : "l"(at));
    using Bits = Choose<sizeof(Stored) == 4, u32, Choose<sizeof(Stored) == 2, u16, u8>>;
    if constexpr (kSame<Stored, bool>) {
      return bits != 0;
    } else {
      return decode(bit_cast<Stored>(static_cast<Bits>(bits)));
    }
  }
#else
  if constexpr (kSame<Stored, bool>) {
    return *reinterpret_cast<const u8*>(at) != 0;
  } else {
    return decode(*at);
  }
#endif
}

}  // namespace foveate
