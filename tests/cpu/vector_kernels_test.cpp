// The Python tests check DeepSeek's functions with the best instruction set. The others must agree.
#include "src/cpu/vector_kernels.h"

#include <gtest/gtest.h>

#include <array>

namespace foveate::cpu {
namespace {

constexpr int kKeys = 13, kWidth = 48, kCount = kKeys * kWidth;

struct alignas(kVectorAlignment) Results {
  std::array<float, kCount> products, sums, d_weights, restored;
  std::array<u32, kCount> ranks;
  QuantizedRow row;
};

// Small integers make every sum exact in any order.
Results results_of(const VectorKernels& kernels) {
  Results results{};
  alignas(kVectorAlignment) std::array<float, kCount> weights{};
  for (int i = 0; i < kCount; ++i) {
    results.products[i] = static_cast<float>(i * 37 % 101 - 50);
    weights[i] = static_cast<float>(i * 11 % 7 - 3);
  }
  kernels.rank(results.ranks.data(), results.products.data(), kCount - 3);
  kernels.quantize(results.row, results.products.data());
  kernels.dequantize(results.restored.data(), results.row);
  kernels.sum_rectified(results.products.data(), 0, weights.data(), kKeys, kWidth,
                        results.sums.data());
  kernels.differentiate_rectified(results.products.data(), 0, weights.data(), kKeys, kWidth,
                                  weights.data(), results.d_weights.data());
  kernels.add(results.sums.data(), weights.data(), kWidth);
  return results;
}

TEST(VectorKernels, EveryInstructionSetAgreesWithTheBest) {
  const Results best = results_of(*supported_kernels().front());
  for (const VectorKernels* kernels : supported_kernels()) {
    SCOPED_TRACE(kernels->name);
    const Results found = results_of(*kernels);
    EXPECT_EQ(found.products, best.products);
    EXPECT_EQ(found.sums, best.sums);
    EXPECT_EQ(found.d_weights, best.d_weights);
    EXPECT_EQ(found.restored, best.restored);
    EXPECT_EQ(found.ranks, best.ranks);
  }
}

}  // namespace
}  // namespace foveate::cpu
