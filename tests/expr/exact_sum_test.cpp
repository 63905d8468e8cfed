#include "kernels/expr/exact_sum.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace foveate {
namespace {

float sum_of(const std::vector<float>& values) {
  ExactSum sum{};
  for (const float value : values) sum.add(value, [](i64& limb, i64 amount) { limb += amount; });
  return sum.total();
}

TEST(ExactSum, KeepsAValueOfAnySizeThatItHolds) {
  for (int exponent = -56; exponent < 39; ++exponent) {
    const float value = std::ldexp(0x1.fffffep0F, exponent);
    EXPECT_EQ(sum_of({value}), value);
    EXPECT_EQ(sum_of({-value, 0}), -value);
  }
}

TEST(ExactSum, CancelsExactly) {
  EXPECT_EQ(sum_of({1e11F, -3e-12F, 0.1F, -1e11F, -0.1F}), -3e-12F);
}

TEST(ExactSum, LeavesTheRestToFloats) {
  EXPECT_FALSE(ExactSum::holds(0x1p39F) || ExactSum::holds(-infinity()) ||
               ExactSum::holds(std::nanf("")));
}

}  // namespace
}  // namespace foveate
