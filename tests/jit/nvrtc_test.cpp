#include "src/jit/nvrtc.h"

#include <gtest/gtest.h>

namespace foveate::jit {
namespace {

TEST(Nvrtc, PyTorchsVersionComesFirstIfTheDriverLoadsIt) {
  EXPECT_EQ(nvrtc_majors(12, 13), (std::vector{12, 13}));
  EXPECT_EQ(nvrtc_majors(13, 13), (std::vector{13, 12}));
  EXPECT_EQ(nvrtc_majors(13, 12), (std::vector{12, 13}));
  EXPECT_EQ(nvrtc_majors(12, 0), (std::vector{12, 13}));
}

TEST(Nvrtc, OtherwiseTheNewestThatTheDriverLoads) {
  EXPECT_EQ(nvrtc_majors(0, 12), (std::vector{12, 13}));
  EXPECT_EQ(nvrtc_majors(0, 14), (std::vector{13, 12}));
  EXPECT_EQ(nvrtc_majors(0, 0), (std::vector{13, 12}));
}

TEST(Nvrtc, ACardThatItDoesNotKnowGetsItsFamilysCode) {
  const std::vector of_12_8{80, 86, 87, 89, 90, 100, 101, 120};
  EXPECT_EQ(capability_for(89, of_12_8), 89);
  EXPECT_EQ(capability_for(103, of_12_8), 100);
  EXPECT_EQ(capability_for(121, of_12_8), 120);
  EXPECT_EQ(capability_for(110, of_12_8), 0);
}

}  // namespace
}  // namespace foveate::jit
