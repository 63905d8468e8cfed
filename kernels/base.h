// Vocabulary for code that both the host compiler and NVRTC read. NVRTC has no standard library.
#pragma once

#ifdef __CUDACC_RTC__
#define FOVEATE_INLINE __device__ __forceinline__
#define FOVEATE_UNROLL _Pragma("unroll")
#else
// Always inlined, so that the linker cannot hand an AVX-512 copy to a baseline caller.
#define FOVEATE_INLINE inline __attribute__((always_inline))
#define FOVEATE_UNROLL
#endif

namespace foveate {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long;
using u64 = unsigned long;
static_assert(sizeof(i64) == 8);

template <class A, class B>
constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

template <class T>
concept Real = kSame<T, float> || kSame<T, double>;

template <bool kFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Choose = typename Choice<kFirst, A, B>::Type;

template <class To, class From>
FOVEATE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC_RTC__
  memcpy(&to, &from, sizeof to);
#else
  __builtin_memcpy(&to, &from, sizeof to);
#endif
  return to;
}

template <class T>
FOVEATE_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
FOVEATE_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
template <class T>
FOVEATE_INLINE constexpr T ceil_div(T a, T b) {
  return a / b + (a % b != 0 ? 1 : 0);
}
template <class T>
FOVEATE_INLINE constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

// The last of `count` numbers from 0 for which `holds` is true. It is true of 0, and turns once.
template <class Holds>
FOVEATE_INLINE int last_where(int count, Holds holds) {
  int last = 0;
  for (int end = count; end - last > 1;) {
    const int middle = last + (end - last) / 2;
    (holds(middle) ? last : end) = middle;
  }
  return last;
}

FOVEATE_INLINE int count_bits(u32 bits) {
#ifdef __CUDACC_RTC__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

FOVEATE_INLINE float infinity() { return bit_cast<float>(0x7f800000U); }
constexpr float kLowestFloat = -0x1.fffffep127F;
constexpr float kLog2E = 1.4426950408889634F;
constexpr float kLn2 = 0.6931471805599453F;

}  // namespace foveate
