#include "src/expr/pair_read.h"

namespace foveate {
namespace {

constexpr std::size_t kMostAxes = 4;  // Of a tensor map.

bool suits(DType stored, DType result) {
  if (result == DType::kBool) return stored == DType::kBool;
  return stored == DType::kFloat16 || stored == DType::kBFloat16 || stored == DType::kFloat32;
}

}  // namespace

std::optional<PairRead> pair_read_of(const Graph& graph, int result) {
  for (const int index : graph.needed_by({&result, 1})) {
    const Node& load = graph[index];
    const std::size_t rank = load.operands.size();
    if (load.op != Op::kLoad || rank < 2 || rank > kMostAxes) continue;
    const Node &line = graph[load.operands[rank - 2]], &entry = graph[load.operands[rank - 1]];
    const auto is = [&](const Node& position, Op op) {
      return position.op == Op::kPosition && graph[position.operands[0]].op == op;
    };
    const bool along_keys = is(line, Op::kQuery) && is(entry, Op::kKey),
               along_queries = is(line, Op::kKey) && is(entry, Op::kQuery);
    Dependence varies = 0;
    for (std::size_t axis = 0; axis + 2 < rank; ++axis) {
      varies |= graph[load.operands[axis]].dependence;
    }
    if ((along_keys || along_queries) && (varies & (kOnQuery | kOnKey | kOnScore)) == 0 &&
        suits(load.dtype, graph[result].type())) {
      return PairRead{index, line.operands[1], entry.operands[1], along_keys, varies};
    }
  }
  return std::nullopt;
}

}  // namespace foveate
