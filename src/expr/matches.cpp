#include "src/expr/matches.h"

#include <algorithm>
#include <utility>

namespace foveate {

std::vector<Match> matches_of(const Program& mask) {
  const auto is_output = [](const Stage& stage, int index) {
    return std::ranges::binary_search(stage.outputs, index);
  };
  std::vector<Match> matches;
  for (const int index : mask.stages.element) {
    const Node& node = mask.graph[index];
    if (node.op != Op::kEqual && node.op != Op::kNotEqual) continue;
    int row = node.operands[0], column = node.operands[1];
    if (is_output(mask.stages.column, row)) std::swap(row, column);
    if (is_output(mask.stages.row, row) && is_output(mask.stages.column, column) &&
        (node.dependence & kOnMemory) != 0 && mask.graph[row].type() != DType::kBool) {
      matches.push_back({index, row, column});
      if (matches.size() == kMostMatches) break;
    }
  }
  return matches;
}

MatchTables match_tables(const Program& mask, const Tiling& tiling, i64 least_pairs) {
  constexpr int kLeastQueries = 256;
  const i64 keys = tiling.keys;
  const i64 least_in_slice = least_pairs / std::max<i64>(tiling.slices(), 1);
  if (tiling.queries < kLeastQueries || tiling.queries * keys < least_in_slice) return {};
  return {nullptr, static_cast<int>(matches_of(mask).size()), static_cast<u32>(keys * 3 / 2 + 1)};
}

}  // namespace foveate
