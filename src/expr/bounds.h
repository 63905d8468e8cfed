// The range of every node of a typed graph, from dtypes, sizes and numbers alone.
#pragma once

#include <vector>

#include "src/expr/graph.h"

namespace foveate {

// The positions to consider, ends included.
struct Box {
  Range batch, head, query, key;
};

// A node that the host knows gets its exact value as both ends, even if that is NaN.
std::vector<Range> bound_nodes(const Graph& graph, const Box& box, const Function& function,
                               float scale);

// The same for the smallest inputs. What passes 32 bits even then does so because of a dtype or a
// constant, so it is wide in every variant of the kernel.
std::vector<Range> bound_nodes_for_small_inputs(const Graph& graph);

// The range of a node that is no leaf, from its operands' ranges.
Range bound_node(const Node& node, const std::vector<Range>& ranges);

inline bool fits_32_bits(Range range) {
  return range.low == static_cast<int>(range.low) && range.high == static_cast<int>(range.high);
}

}  // namespace foveate
