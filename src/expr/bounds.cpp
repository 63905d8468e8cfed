#include "src/expr/bounds.h"

#include <variant>

namespace foveate {
namespace {

Range point(Word word) { return {word, word}; }

Word number_as(DType dtype, const Number& number) {
  return with_stored_type(dtype, [&]<class Stored>() {
    return std::visit([](auto value) { return to_word(convert<Held<Stored>>(value)); }, number);
  });
}

}  // namespace

Range bound_node(const Node& node, const std::vector<Range>& ranges) {
  if (node.op == Op::kConstant) return point(node.value);
  if (node.bound == nullptr) return storable_range(node.dtype);
  return node.bound(node.operands.data(), ranges.data());
}

std::vector<Range> bound_nodes(const Graph& graph, const Box& box, const Function& function,
                               float scale) {
  std::vector<Range> ranges(graph.size());
  const auto range_of = [&](const Node& node) {
    switch (node.op) {
      case Op::kBatch: return box.batch;
      case Op::kHead: return box.head;
      case Op::kQuery: return box.query;
      case Op::kKey: return box.key;
      case Op::kScale: return point(to_word(scale));
      case Op::kNumber: return point(number_as(node.dtype, function.numbers.at(node.value)));
      case Op::kSize:
        return point(function.tensors.at(node.value / kMaxRank).sizes[node.value % kMaxRank]);
      default:
        return node.known_to_host() && node.evaluate != nullptr
                   ? point(node.evaluate(node.operands.data(), ranges.data()))
                   : bound_node(node, ranges);
    }
  };
  for (int index = 0; index < graph.size(); ++index) ranges[index] = range_of(graph[index]);
  return ranges;
}

std::vector<Range> bound_nodes_for_small_inputs(const Graph& graph) {
  std::vector<Range> ranges(graph.size());
  for (int index = 0; index < graph.size(); ++index) {
    const Node& node = graph[index];
    const bool input = node.operands.empty() && node.op != Op::kConstant && node.op != Op::kLoad;
    ranges[index] = input && node.op != Op::kScore ? point(number_as(node.dtype, i64{1}))
                                                   : bound_node(node, ranges);
  }
  return ranges;
}

}  // namespace foveate
