#include "src/expr/grain.h"

#include <algorithm>
#include <numeric>

namespace foveate {
namespace {

constexpr Dependence kOnBoth = kOnQuery | kOnKey;

// The n of `x op n`, where x is an integer that varies along `axis` alone. Otherwise 0.
i64 divisor_of(const Graph& graph, const Node& node, Op op, Dependence axis) {
  const bool matches = node.op == op && (node.dependence & kOnBoth) == axis &&
                       graph[node.operands[1]].op == Op::kConstant && !is_real(node.dtype);
  return matches ? greater<i64>(graph[node.operands[1]].value, 0) : 0;
}

// The ends that a conjunction gives a row's keys. `abs(x) < n` and `f(q) == g(kv)` give both, and
// another comparison one.
Grain ends_of(const Graph& graph, int result) {
  const auto on_both = [&](int index) { return (graph[index].dependence & kOnBoth) == kOnBoth; };
  const auto is_position = [&](int index) { return graph[index].operands.empty(); };
  int ends = 0, diagonals = 0;
  for (const int index :
       graph.needed_by({&result, 1}, [](const Node& node) { return node.op != Op::kAnd; })) {
    const Node& node = graph[index];
    if (node.op == Op::kAnd || !on_both(index)) continue;
    const bool orders = node.op == Op::kLess || node.op == Op::kLessEqual;
    if (orders && std::ranges::all_of(node.operands, is_position)) {
      ++diagonals;
    } else if (orders) {
      ends += graph[node.operands[0]].op == Op::kAbs ? 2 : 1;
    } else if (node.op == Op::kEqual && std::ranges::none_of(node.operands, on_both)) {
      ends += 2;
    } else {
      return {};
    }
  }
  return {.two_ends = ends + diagonals >= 2, .loose_ends = ends >= 2 && diagonals == 0};
}

}  // namespace

Grain grain_of(const Graph& graph, int result) {
  // A window on an image cuts each of its lines into a short run of keys.
  constexpr i64 kShortestLine = 16;
  i64 query_line = 0, key_line = 0;
  for (const int index : graph.needed_by({&result, 1})) {
    const Node& node = graph[index];
    const auto note_line = [&](Dependence axis, Op position, i64& line) {
      const i64 length = divisor_of(graph, node, Op::kModulo, axis);
      if (length >= kShortestLine && graph[node.operands[0]].op == position) {
        line = line == 0 ? length : lesser(line, length);
      }
    };
    note_line(kOnQuery, Op::kQuery, query_line), note_line(kOnKey, Op::kKey, key_line);
    if (node.op != Op::kLoad || (node.dependence & kOnBoth) != kOnBoth) continue;
    Grain table;  // As in `table[q // n, kv // m]`.
    for (const int source : graph.needed_by(node.operands)) {
      if (table.queries == 0) {
        table.queries = divisor_of(graph, graph[source], Op::kFloorDivide, kOnQuery);
      }
      if (table.keys == 0) table.keys = divisor_of(graph, graph[source], Op::kFloorDivide, kOnKey);
    }
    if (table.queries > 0 || table.keys > 0) return table;
  }
  if (key_line == 0) return ends_of(graph, result);
  return {kShortestLine, kShortestLine, key_line, query_line == key_line ? key_line : 0};
}

i64 heads_alike(const Graph& graph, int result) {
  const auto is_head = [&](int index) { return graph[index].op == Op::kHead; };
  i64 alike = is_head(result) ? 1 : 0;
  for (const int index : graph.needed_by({&result, 1})) {
    const Node& node = graph[index];
    if (std::ranges::none_of(node.operands, is_head)) continue;
    alike = std::gcd(alike, greater<i64>(divisor_of(graph, node, Op::kFloorDivide, 0), 1));
  }
  return alike;
}

}  // namespace foveate
