#pragma once

#include "src/expr/graph.h"

namespace foveate {

// Whether a node varies with the key, but only through its distance from the query.
bool follows_diagonals(const Graph& graph, int node);

}  // namespace foveate
