// Fast math for scores. Masks never get it.
#pragma once

#include "src/expr/graph.h"

namespace foveate {

// score = factor * core, and the host knows the factor. If it is positive, the softmax multiplies
// by it at no cost.
struct RelaxedScore {
  int score, core, factor;
};

// Adds a cheaper form of `score` to the graph. What feeds a comparison, an index or a rounding
// stays exact, since there a small error becomes a large one.
RelaxedScore relax(Graph& graph, int score);

// Adds an operation on real operands, in its cheapest form.
int relaxed_operation(Graph& graph, Op op, std::vector<int> operands);

}  // namespace foveate
