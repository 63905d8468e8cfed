#include "kernels/expr/element.h"

#include <gtest/gtest.h>

#include <cmath>

namespace foveate {
namespace {

// Each value survives, and each midpoint goes to its even neighbour.
template <class Stored>
void expect_nearest_even(u16 infinity_bits) {
  for (u16 bits = 0; bits + 1 < infinity_bits; ++bits) {
    const float value = decode(Stored{bits}), next = decode(Stored{static_cast<u16>(bits + 1)});
    const float middle = value + (next - value) / 2;
    ASSERT_EQ(encode<Stored>(value).bits, bits);
    ASSERT_EQ(encode<Stored>(-value).bits, bits | 0x8000);
    ASSERT_EQ(encode<Stored>(middle).bits, bits + bits % 2);
    ASSERT_EQ(encode<Stored>(std::nextafter(middle, next)).bits, bits + 1);
  }
  EXPECT_EQ(encode<Stored>(-kLowestFloat).bits, infinity_bits);
  EXPECT_EQ(decode(Stored{infinity_bits}), infinity());
  EXPECT_TRUE(std::isnan(decode(encode<Stored>(std::nanf("")))));
}

TEST(Element, HalfRoundsToNearestEven) {
  expect_nearest_even<Half>(0x7c00);
  EXPECT_EQ(decode(Half{1}), 0x1p-24F);
  EXPECT_EQ(decode(Half{0x7bff}), 65504.F);
}

TEST(Element, BFloat16RoundsToNearestEven) { expect_nearest_even<BFloat16>(0x7f80); }

TEST(Element, Float8) {
  EXPECT_EQ(decode(Float8E4M3{0x7e}), 448.F);
  EXPECT_EQ(decode(Float8E4M3{0x81}), -0x1p-9F);
  EXPECT_TRUE(std::isnan(decode(Float8E4M3{0x7f})));
  EXPECT_EQ(decode(Float8E5M2{0x7b}), 57344.F);
}

TEST(Element, FloatsThatNoIntegerHolds) {
  EXPECT_EQ(convert<i64>(1e30F), 0x7fffffffffffffff);
  EXPECT_EQ(convert<i64>(std::nanf("")), 0);
  EXPECT_EQ(convert<u8>(-1.5F), 255);
}

}  // namespace
}  // namespace foveate
