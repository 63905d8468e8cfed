// Every rule of the interval arithmetic, against the operation itself.
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <random>
#include <tuple>
#include <vector>

#include "src/expr/operations.h"

namespace foveate {
namespace {

// Sorted, with the values at which rules tend to break.
template <class T>
std::vector<T> awkward_values() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> values{T{0}, T{1}, Limits::max(), Limits::lowest()};
  if constexpr (!kSame<T, bool>) {
    for (const int value : {1, 2, 3, 7, 8, 31, 32, 63, 64, 127, 128, 255, 256, 46341, 70000}) {
      values.insert(values.end(), {static_cast<T>(value), static_cast<T>(-value)});
    }
    values.insert(values.end(), {Limits::max() - 1, Limits::lowest() + 1, Limits::max() / 2});
  }
  if constexpr (Real<T>) {
    values.insert(values.end(), {-T{0}, T{0.5}, T{-0.5}, T{2.5}, Limits::denorm_min(),
                                 Limits::infinity(), -Limits::infinity()});
  }
  std::sort(values.begin(), values.end());
  return values;
}

template <class T>
struct Sample {
  Interval<T> range;
  T value;

  static Sample draw(std::mt19937& random) {
    static const std::vector<T> values = awkward_values<T>();
    const std::size_t low = random() % values.size();
    const std::size_t span =
        random() % std::min<std::size_t>(values.size() - low, 1 << random() % 6);
    const Interval<T> range{values[low], values[low + span]};
    if (!range.ordered() && random() % 4 == 0) return {range, std::numeric_limits<T>::quiet_NaN()};
    return {range, values[low + random() % (span + 1)]};
  }
};

template <class Operation, class... Types>
int count_escapes(std::mt19937& random) {
  int escapes = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    std::apply(
        [&](const auto&... operands) {
          const auto value = op::apply(Operation{}, operands.value...);
          const auto range = op::bound(Operation{}, operands.range...);
          escapes += (value != value ? range.ordered() : !range.holds(value)) ? 1 : 0;
        },
        std::tuple{Sample<Types>::draw(random)...});
  }
  return escapes;
}

using Counter = int (*)(std::mt19937&);

Counter counter_for(Op op, DType result, DType operand) {
  return with_operation<Counter>(
      op, result, operand, []<class Operation, class... Types>(Operation, Operands<Types...>) {
        // Its second operand is a tensor's size, which these samples are not.
        if constexpr (kSame<Operation, op::Position>) {
          return Counter{};
        } else {
          return Counter{count_escapes<Operation, Types...>};
        }
      });
}

TEST(Interval, HoldsEveryResult) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  int checked = 0;
  for (int code = 0; code < static_cast<int>(Op::kScale); ++code) {
    const auto op = static_cast<Op>(code);
    for (const DType operand :
         {DType::kBool, DType::kInt32, DType::kInt64, DType::kFloat32, DType::kFloat64}) {
      for (int target = 0; target <= (op == Op::kCast ? static_cast<int>(DType::kFloat64) : 0);
           ++target) {
        const Counter counter = counter_for(op, static_cast<DType>(target), operand);
        if (counter == nullptr) continue;
        EXPECT_EQ(counter(random), 0)
            << info_of(op).name << " of " << name_of(operand) << ", cast " << target;
        ++checked;
      }
    }
  }
  EXPECT_GT(checked, 150);
}

TEST(Interval, PositionsStayInsideTheirAxis) {
  for (int low = -9; low < 9; ++low) {
    for (int high = low; high < 9; ++high) {
      const Interval<int> range =
          op::bound(op::Position{}, Interval<int>{low, high}, Interval<int>::of(5));
      EXPECT_TRUE(range.low >= 0 && range.high < 5);
      for (int index = low; index <= high; ++index) {
        EXPECT_TRUE(range.holds(op::apply(op::Position{}, index, 5)));
      }
    }
  }
}

TEST(Interval, IsTightForTheUsualMasks) {
  const Interval<int> keys{256, 383};
  EXPECT_TRUE(op::bound(op::FloorDivide{}, keys, Interval<int>::of(128)).point());
  EXPECT_EQ(op::bound(op::Modulo{}, keys, Interval<int>::of(256)).high, 127);
  EXPECT_TRUE(op::bound(op::LessEqual{}, keys, Interval<int>{383, 500}).low);
}

}  // namespace
}  // namespace foveate
