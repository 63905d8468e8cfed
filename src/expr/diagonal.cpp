#include "src/expr/diagonal.h"

#include <algorithm>
#include <optional>

namespace foveate {
namespace {

// How much a node grows when query and key both grow by one, if that is always the same.
using Drift = std::optional<u64>;

Drift drift_of(const Node& node, const std::vector<Drift>& drifts) {
  if (node.op == Op::kQuery || node.op == Op::kKey) return 1;
  if (node.op == Op::kScore) return std::nullopt;
  if (std::ranges::all_of(node.operands, [&](int at) { return drifts[at] == 0U; })) return 0;
  const Drift a = drifts[node.operands.front()], b = drifts[node.operands.back()];
  if (!a || !b || (node.dtype != DType::kInt32 && node.dtype != DType::kInt64)) return std::nullopt;
  switch (node.op) {
    case Op::kCast: return a;
    case Op::kNegate: return -*a;
    case Op::kAdd: return *a + *b;
    case Op::kSubtract: return *a - *b;
    default: return std::nullopt;
  }
}

}  // namespace

bool follows_diagonals(const Graph& graph, int node) {
  std::vector<Drift> drifts(graph.size());
  for (const int index : graph.needed_by({&node, 1}))
    drifts[index] = drift_of(graph[index], drifts);
  return (graph[node].dependence & kOnKey) != 0 && drifts[node] == 0U;
}

}  // namespace foveate
