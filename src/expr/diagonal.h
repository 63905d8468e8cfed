#pragma once

#include "src/expr/graph.h"

namespace foveate {

// Whether, for a given score, these nodes vary with query and key only through their distance.
bool follow_diagonals(const Graph& graph, std::span<const int> nodes);

}  // namespace foveate
