// The C++ interface, with no Python and no PyTorch.
#include "foveate/attention.h"

#include <gtest/gtest.h>

#include <vector>

#include "foveate/error.h"
#include "src/common/dtype.h"

namespace foveate {
namespace {

class CausalAverage : public testing::Test {
 protected:
  static constexpr i64 kLength = 150;

  CausalAverage() {
    for (i64 i = 0; i < kLength; ++i) values_[i] = static_cast<float>(i);
    arguments_.query = arguments_.key = view(zeros_);
    arguments_.value = view(values_);
    Function& mask = arguments_.mask_mod.emplace();
    mask.result = mask.add(Op::kLessEqual, mask.add(Op::kKey), mask.add(Op::kQuery));
  }

  static TensorView view(std::vector<float>& data) {
    return dense_view(data.data(), DType::kFloat32, kCpu, {1, 1, kLength, 1});
  }

  std::vector<float> zeros_ = std::vector<float>(kLength), values_ = zeros_, out_ = zeros_;
  Context context_{.threads = 2};
  AttentionArguments arguments_;
};

TEST_F(CausalAverage, EqualScoresAverageTheEarlierValues) {
  for (const std::string& instruction_set : cpu_instruction_sets()) {
    arguments_.config = instruction_set;
    flex_attention(context_, arguments_, {view(out_)});
    for (i64 i = 0; i < kLength; ++i) EXPECT_FLOAT_EQ(out_[i], static_cast<float>(i) / 2);
  }
}

TEST_F(CausalAverage, ExplainCountsTheTriangle) {
  const TileCounts tiles = explain(context_, arguments_).tiles;
  EXPECT_EQ((std::vector{tiles.empty, tiles.partial, tiles.full}), (std::vector<i64>{3, 3, 3}));
}

TEST_F(CausalAverage, AnOutputOfAnotherShapeIsRefused) {
  TensorView out = view(out_);
  out.sizes[2] -= 1;
  EXPECT_THROW(flex_attention(context_, arguments_, {out}), ValueError);
}

}  // namespace
}  // namespace foveate
