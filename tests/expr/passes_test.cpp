#include <gtest/gtest.h>

#include <algorithm>

#include "foveate/error.h"
#include "src/expr/bind.h"

namespace foveate {
namespace {

constexpr MaskShape kShape{2, 4, 1000, 1000};

std::ptrdiff_t count(const Program& program, const std::vector<int>& nodes, Op op) {
  return std::ranges::count(nodes, op, [&](int index) { return program.graph[index].op; });
}

Function same_document(const TensorView& ids) {
  Function mask;
  const int tensor = mask.add_tensor(ids);
  const int of_query = mask.add(Op::kSubscript, tensor, mask.add(Op::kQuery));
  mask.result =
      mask.add(Op::kEqual, of_query, mask.add(Op::kSubscript, tensor, mask.add(Op::kKey)));
  return mask;
}

TEST(Passes, LoadsAreHoistedOutOfTheElementStage) {
  const BoundFunction bound =
      bind(same_document(dense_view(nullptr, DType::kInt32, kCpu, {1000})), Role::kMask, kShape);
  const Program& program = *bound.program;
  EXPECT_EQ(count(program, program.stages.row.nodes, Op::kLoad), 1);
  EXPECT_EQ(count(program, program.stages.column.nodes, Op::kLoad), 1);
  EXPECT_EQ(program.stages.element.size(), 1);
  EXPECT_EQ(bound.varies, kOnQuery | kOnKey | kOnMemory);
  EXPECT_TRUE(bound.unsure.empty());
}

TEST(Passes, OffsetsAreWideOnlyPast31Bits) {
  const auto offset_type = [](i64 size) {
    return bind(same_document(dense_view(nullptr, DType::kUInt8, kCpu, {size})), Role::kMask,
                kShape)
        .program->offset_type;
  };
  EXPECT_EQ(offset_type((i64{1} << 31) - 1), DType::kInt32);
  EXPECT_EQ(offset_type((i64{1} << 31) + 1), DType::kInt64);
}

TEST(Passes, NeutralTermsVanish) {
  Function mask;
  const int causal = mask.add(Op::kLessEqual, mask.add(Op::kKey), mask.add(Op::kQuery));
  const int batch = mask.add(Op::kMultiply, mask.add(Op::kBatch), mask.add_constant(0));
  mask.result = mask.add(Op::kOr, causal, mask.add(Op::kLess, batch, mask.add_constant(0)));
  EXPECT_EQ(bind(mask, Role::kMask, kShape).program->stages.element.size(), 1);
  EXPECT_FALSE(inputs_of(mask).batch);
}

TEST(Passes, APositiveFactorIsLeftToTheSoftmax) {
  Function score;
  score.result = score.add(Op::kMultiply, score.add(Op::kScore), score.add_integer(3));
  const BoundFunction bound = bind(score, Role::kScore, kShape, 0.5F);
  EXPECT_EQ(bound.factor, 1.5F);
  EXPECT_EQ(bound.program->graph[bound.program->result].op, Op::kScore);
  EXPECT_EQ(bind(score, Role::kScore, kShape, -0.5F).factor, 1.F);
}

TEST(Passes, WhatFeedsARoundingStaysExact) {
  Function score;
  const int tanh = score.add(Op::kTanh, score.add(Op::kScore));
  score.result = score.add(Op::kAdd, tanh, score.add(Op::kFloor, tanh));
  const BoundFunction bound = bind(score, Role::kScore, kShape);
  const Graph& graph = bound.program->graph;
  const std::vector<int>& terms = graph[bound.program->result].operands;
  EXPECT_TRUE(graph[terms[0]].approximate);
  EXPECT_FALSE(graph[graph[terms[1]].operands[0]].approximate);
}

TEST(Passes, MalformedInstructionsAreRefused) {
  Function mask;
  mask.result = mask.add(Op::kLess, 0, 7);
  EXPECT_THROW(analyse(mask, Role::kMask), ValueError);
}

}  // namespace
}  // namespace foveate
