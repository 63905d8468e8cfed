#include "foveate/expression.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "foveate/attention.h"

namespace foveate {
namespace {

using Term = std::function<Expr(const Expr&)>;

TensorView view(float* data, std::initializer_list<std::int64_t> sizes) {
  return dense_view(data, DType::kFloat32, kCpu, sizes);
}

// With a single key, lse is the score.
struct OnePair {
  explicit OnePair(Function score) {
    arguments.query = arguments.key = arguments.value = view(&zero, {1, 1, 1, 1});
    arguments.score_mod = std::move(score);
    flex_attention({}, arguments, {view(&out, {1, 1, 1, 1}), &lse});
  }

  std::vector<float> gradients(int count) {
    std::vector<float> captured(count);
    float one = 1, unused[3];
    flex_attention_backward(
        {}, arguments, {view(&out, {1, 1, 1, 1}), &lse},
        {arguments.query, &one, view(unused, {1, 1, 1, 1}), view(unused + 1, {1, 1, 1, 1}),
         view(unused + 2, {1, 1, 1, 1}), nullptr, captured.data()});
    return captured;
  }

  float zero = 0, out = 0, lse = 0;
  AttentionArguments arguments;
};

Function score_of(const Term& term, const std::vector<TensorView>& trainable = {}) {
  return record_score([&](auto score, auto, auto, auto q, auto) { return score + term(q); },
                      trainable);
}

// `term` gets the integer 0.
float value_of(const Term& term) { return OnePair(score_of(term)).lse; }

#define EXPECT_VALUE(expression, expected) \
  EXPECT_NEAR(value_of([&](const Expr& zero) -> Expr { return expression; }), expected, 1e-5)
#define EXPECT_REFUSED(expression, Error) \
  EXPECT_THROW(value_of([&](const Expr& zero) -> Expr { return expression; }), Error)

TEST(Expression, IntegersFollowPython) {
  EXPECT_VALUE(floor_divide(zero - 7, 2), -4);
  EXPECT_VALUE((zero - 7) % 4, 1);
  EXPECT_VALUE(trunc_divide(zero - 7, 2), -3);
  EXPECT_VALUE(fmod(zero - 7, 4), -3);
  EXPECT_VALUE(divide(zero + 7, 2), 3.5);
  EXPECT_VALUE((zero + 7) / 2.0, 3.5);
  EXPECT_VALUE(pow(zero + 3, 2) << 1, 18);
  EXPECT_VALUE(((zero + 6) ^ 3) | 8, 13);
  EXPECT_VALUE(clamp(zero + 9, -2, 5), 5);
}

TEST(Expression, LogicIsOnTruthNotOnBits) {
  EXPECT_VALUE((zero + 2) && (zero + 1), 1);
  EXPECT_VALUE(!(zero + 2) || zero > 0, 0);
  EXPECT_VALUE(where(zero >= 0 && true, 2.5, zero), 2.5);
}

TEST(Expression, FunctionsAreThoseOfTheirNames) {
#define EXPECT_FUNCTION(name) EXPECT_VALUE(name(zero + 0.4), std::name(0.4));
  // clang-format off
  EXPECT_FUNCTION(exp) EXPECT_FUNCTION(exp2) EXPECT_FUNCTION(expm1) EXPECT_FUNCTION(log)
  EXPECT_FUNCTION(log2) EXPECT_FUNCTION(log10) EXPECT_FUNCTION(log1p) EXPECT_FUNCTION(sqrt)
  EXPECT_FUNCTION(sin) EXPECT_FUNCTION(cos) EXPECT_FUNCTION(tan) EXPECT_FUNCTION(asin)
  EXPECT_FUNCTION(acos) EXPECT_FUNCTION(atan) EXPECT_FUNCTION(sinh) EXPECT_FUNCTION(cosh)
  EXPECT_FUNCTION(tanh) EXPECT_FUNCTION(asinh) EXPECT_FUNCTION(atanh) EXPECT_FUNCTION(erf)
  EXPECT_FUNCTION(erfc) EXPECT_FUNCTION(floor) EXPECT_FUNCTION(ceil)
  // clang-format on
}

TEST(Expression, GradientsComeInTheOrderOfTheList) {
  float a[] = {3, 5}, b = 2;
  const TensorView first = view(a, {1, 2}), second = view(&b, {});
  const Term term = [&](const Expr& zero) {
    return Expr(first)[zero][-1] * Expr(first)[0][1] + clamp(Expr(second), 2, 4);
  };
  OnePair pair(score_of(term, {second, first}));
  EXPECT_FLOAT_EQ(pair.lse, 27);
  EXPECT_EQ(pair.gradients(3), (std::vector<float>{1, 0, 10}));
}

TEST(Expression, ASharedPartIsRecordedOnce) {
  const Function function = score_of([](Expr sum) {
    for (int i = 0; i < 100; ++i) sum = sum + sum;
    return sum;
  });
  EXPECT_EQ(function.code.size(), 103);
}

TEST(Expression, DTypesArePromoted) {
  const Expr half = Expr(1).to(DType::kFloat16), byte = Expr(1).to(DType::kUInt8);
  const Expr table(dense_view(nullptr, DType::kUInt16, kCpu, {2}));
  EXPECT_EQ((half * 0.5 + byte).dtype(), DType::kFloat16);
  EXPECT_EQ((byte + 1).dtype(), DType::kUInt8);
  EXPECT_EQ(where(byte > 0, byte, 0.5).dtype(), DType::kFloat32);
  EXPECT_EQ(table[0].dtype(), DType::kInt32);
  EXPECT_EQ((half < 1).dtype(), DType::kBool);
}

TEST(Expression, OnlyADivisorIsCompiledIn) {
  const Function function = score_of([](const Expr& zero) { return (zero + 5) % 3; });
  EXPECT_EQ(function.numbers, std::vector<Number>{std::int64_t{5}});
}

TEST(Expression, MistakesAreRefused) {
  float data[2] = {};
  const Expr table(view(data, {1, 2}));
  EXPECT_REFUSED(zero / 2, TypeError);
  EXPECT_REFUSED(zero % 0, ValueError);
  EXPECT_REFUSED(table[zero], ValueError);
  EXPECT_REFUSED(table[zero][0][0], IndexError);
  EXPECT_REFUSED(table[zero][2], IndexError);
  EXPECT_REFUSED(table[zero][0.5], TypeError);
  EXPECT_REFUSED(Expr(Op::kAdd, {zero}), ValueError);
  EXPECT_REFUSED(Expr(Op::kCast, {zero}), ValueError);
  EXPECT_THROW(view(data, {1, 1, 1, 1, 1, 1, 1, 1, 1}), ValueError);
  EXPECT_THROW(Context().allocate(1), ValueError);
}

TEST(Expression, ATrainableTensorMustBeRealAndReadAndListedOnce) {
  float data[2] = {};
  const TensorView real = view(data, {}), whole = dense_view(data, DType::kInt32, kCpu, {});
  const Term term = [&](const Expr&) { return Expr(real) + Expr(whole); };
  EXPECT_THROW(score_of(term, {view(data + 1, {})}), ValueError);
  EXPECT_THROW(score_of(term, {real, real}), ValueError);
  EXPECT_THROW(score_of(term, {whole}), TypeError);
}

TEST(Expression, ARunawayLoopIsStopped) {
  const Term endless = [](Expr sum) {
    for (int i = 0; i < 1'000'000; ++i) sum = sum + 1;
    return sum;
  };
  EXPECT_THROW(score_of(endless), ValueError);
}

}  // namespace
}  // namespace foveate
