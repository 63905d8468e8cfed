#include "src/expr/diagonal.h"

#include <algorithm>
#include <optional>

namespace foveate {
namespace {

// How much a node grows when query and key both grow by one, if that is always the same.
using Drift = std::optional<u64>;

Drift drift_of(const Graph& graph, const Node& node, const std::vector<Drift>& drifts) {
  if (node.op == Op::kQuery || node.op == Op::kKey) return 1;
  if (std::ranges::all_of(node.operands, [&](int at) { return drifts[at] == 0U; })) return 0;
  const Drift a = drifts[node.operands.front()], b = drifts[node.operands.back()];
  if (!a || !b || (node.dtype != DType::kInt32 && node.dtype != DType::kInt64)) return std::nullopt;
  switch (node.op) {
    // Callers go a little past the ends, where a narrow sum may wrap around.
    case Op::kCast: return graph[node.operands[0]].operands.empty() ? a : std::nullopt;
    case Op::kNegate: return -*a;
    case Op::kAdd: return *a + *b;
    case Op::kSubtract: return *a - *b;
    default: return std::nullopt;
  }
}

}  // namespace

bool follow_diagonals(const Graph& graph, std::span<const int> nodes) {
  std::vector<Drift> drifts(graph.size());
  for (const int index : graph.needed_by(nodes)) {
    drifts[index] = drift_of(graph, graph[index], drifts);
  }
  return std::ranges::all_of(nodes, [&](int node) { return drifts[node] == 0U; });
}

}  // namespace foveate
