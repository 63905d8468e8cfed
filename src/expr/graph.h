// The typed expression graph. It simplifies as it is built, so every pass gets that for free.
#pragma once

#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "kernels/expr/word.h"
#include "src/expr/operations.h"

namespace foveate {

// An Interval of a node's type, with each end in a word.
struct Range {
  Word low, high;
};

template <class T>
Range to_range(Interval<T> interval) {
  return {to_word(interval.low), to_word(interval.high)};
}
template <class T>
Interval<T> from_range(Range range) {
  return {from_word<T>(range.low), from_word<T>(range.high)};
}
Range storable_range(DType dtype);

using Dependence = unsigned;
enum : Dependence {
  kOnBatch = 1,
  kOnHead = 2,
  kOnQuery = 4,
  kOnKey = 8,
  kOnScore = 16,
  kOnMemory = 32
};

struct Node {
  Op op;
  // A load's stored dtype or a cast's target. Any other node has a type that holds itself.
  DType dtype;
  // All of one type, but for a select's condition.
  std::vector<int> operands{};
  // A constant's value, or the slot of a number, parameter or tensor. For a size, the tensor's
  // slot times kMaxRank plus the axis.
  Word value = 0;
  bool approximate = false;

  // The graph fills these in. Leaves and loads have no functions.
  Dependence dependence = 0;
  Word (*evaluate)(const int* operands, const Range* points) = nullptr;
  Range (*bound)(const int* operands, const Range* ranges) = nullptr;

  DType type() const { return held(dtype); }
  bool known_to_host() const { return dependence == 0; }
};

// Nodes are numbered so that operands come first.
class Graph {
 public:
  // Returns a node with this value: an equal one that exists, a simpler one, or a new one.
  int add(Node node);
  int operation(Op op, std::vector<int> operands, bool approximate = false);
  int constant(i64 value, DType type);
  int cast(int operand, DType dtype);

  const Node& operator[](int index) const { return nodes_[index]; }
  int size() const { return static_cast<int>(nodes_.size()); }

  // `roots` and all that they need, in order, not looking past nodes for which `stop` holds.
  template <class Stop>
  std::vector<int> needed_by(std::span<const int> roots, Stop stop) const {
    std::vector<bool> needed(nodes_.size());
    for (const int root : roots) needed[root] = true;
    std::vector<int> found;
    for (int index = size() - 1; index >= 0; --index) {
      if (!needed[index]) continue;
      found.push_back(index);
      if (stop(nodes_[index])) continue;
      for (const int operand : nodes_[index].operands) needed[operand] = true;
    }
    return {found.rbegin(), found.rend()};
  }
  std::vector<int> needed_by(std::span<const int> roots) const {
    return needed_by(roots, [](const Node&) { return false; });
  }

 private:
  static constexpr int kNoSimpler = -1;
  int simplify(const Node& node);
  int simplify_with_constant(const Node& node, int constant, int other) const;

  std::vector<Node> nodes_;
  std::map<std::tuple<Op, DType, std::vector<int>, Word, bool>, int> known_;
};

}  // namespace foveate
