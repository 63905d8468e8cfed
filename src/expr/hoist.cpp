#include "src/expr/program.h"

namespace foveate {

Stages hoist(const Graph& graph, std::span<const int> results, Dependence varies_by_row) {
  const auto per_element = [&](const Node& node) {
    return (node.dependence & kOnScore) != 0 ||
           ((node.dependence & kOnKey) != 0 && (node.dependence & varies_by_row) != 0);
  };
  const auto is_hoisted = [&](const Node& node) {
    return !per_element(node) && !node.known_to_host();
  };
  Stages stages;
  for (const int index : graph.needed_by(results, is_hoisted)) {
    const Node& node = graph[index];
    if (is_hoisted(node)) {
      ((node.dependence & kOnKey) != 0 ? stages.column : stages.row).outputs.push_back(index);
    } else {
      stages.element.push_back(index);
    }
  }
  for (Stage* stage : {&stages.row, &stages.column}) stage->nodes = graph.needed_by(stage->outputs);
  return stages;
}

}  // namespace foveate
