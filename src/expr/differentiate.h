#pragma once

#include <span>
#include <vector>

#include "src/expr/graph.h"

namespace foveate {

// A trainable tensor, by its slot. Their gradients lie end to end, each dense, in this order.
struct Trainable {
  int slot, rank;
};

struct Derivatives {
  // The derivative by the raw product of query and key; then, for each read of a trainable tensor,
  // the derivative by what was read and that entry's offset among the gradients.
  std::vector<int> results;
  std::vector<int> reads;
};

// Adds the derivatives of `score` to the graph, by eager PyTorch's rules.
Derivatives differentiate(Graph& graph, int score, std::span<const Trainable> trainable);

}  // namespace foveate
