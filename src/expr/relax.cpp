#include "src/expr/relax.h"

#include <numeric>
#include <optional>
#include <utility>

namespace foveate {
namespace {

bool is_continuous(const Node& node) {
  const bool divides_whole = node.op == Op::kFloorDivide || node.op == Op::kTruncDivide ||
                             node.op == Op::kModulo || node.op == Op::kTruncModulo;
  const bool rounds = info_of(node.op).family == Family::kRounding ||
                      (node.op == Op::kCast && node.dtype != node.type());
  return is_real(node.dtype) && !divides_whole && !rounds && node.op != Op::kAtan2;
}

// If the node is a product of something that varies and something the host knows: those two.
std::optional<std::pair<int, int>> as_scaled(const Graph& graph, int index) {
  const Node& node = graph[index];
  if (node.op != Op::kMultiply || !node.approximate) return std::nullopt;
  if (graph[node.operands[1]].known_to_host()) return {{node.operands[0], node.operands[1]}};
  if (graph[node.operands[0]].known_to_host()) return {{node.operands[1], node.operands[0]}};
  return std::nullopt;
}

// (x * a) * b becomes x * (a * b), and x / a becomes x * (1 / a).
int add_relaxed(Graph& graph, Node node) {
  if (node.op == Op::kDivide && graph[node.operands[1]].known_to_host()) {
    node.op = Op::kMultiply;
    node.operands[1] =
        graph.operation(Op::kDivide, {graph.constant(1, node.dtype), node.operands[1]});
  }
  // The hardware's tanh keeps 11 bits: enough for a score, but not for what may scale one.
  node.approximate = node.op != Op::kTanh || (node.dependence & kOnScore) != 0;
  const int index = graph.add(std::move(node));
  const auto outer = as_scaled(graph, index);
  const auto inner = outer ? as_scaled(graph, outer->first) : std::nullopt;
  if (!outer || !inner) return index;
  const int factor = graph.operation(Op::kMultiply, {inner->second, outer->second});
  return graph.operation(Op::kMultiply, {inner->first, factor}, true);
}

}  // namespace

int relaxed_operation(Graph& graph, Op op, std::vector<int> operands) {
  Node node{op, graph[operands[0]].type(), std::move(operands)};
  const bool has_fast_form = node.dtype == DType::kFloat32 && is_continuous(node);
  return has_fast_form ? add_relaxed(graph, std::move(node)) : graph.add(std::move(node));
}

RelaxedScore relax(Graph& graph, int score) {
  std::vector<int> relaxed(graph.size());
  std::iota(relaxed.begin(), relaxed.end(), 0);
  // Discontinuous nodes keep their exact operands, beside any relaxed copies of those.
  const auto stays = [](const Node& node) { return !is_continuous(node) || node.known_to_host(); };
  for (const int index : graph.needed_by({&score, 1}, stays)) {
    Node node = graph[index];
    if (stays(node) || node.evaluate == nullptr) continue;
    for (int& operand : node.operands) operand = relaxed[operand];
    const bool has_fast_form =
        node.dtype == DType::kFloat32 && info_of(node.op).family != Family::kStructure;
    relaxed[index] =
        has_fast_form ? add_relaxed(graph, std::move(node)) : graph.add(std::move(node));
  }
  const int result = relaxed[score];
  if (const auto scaled = as_scaled(graph, result)) return {result, scaled->first, scaled->second};
  return {result, result, graph.constant(1, DType::kFloat32)};
}

}  // namespace foveate
