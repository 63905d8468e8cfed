// A function in the form that kernels run: integer widths chosen, the host's share of the
// arithmetic replaced by parameters, and the rest hoisted as far as it goes.
#pragma once

#include <vector>

#include "src/expr/pair_read.h"

namespace foveate {

// The nodes that run once per row, once per column or once per element, in order.
struct Stage {
  std::vector<int> nodes;
  std::vector<int> outputs;  // What the element stage takes from this one.
};

struct Stages {
  Stage row, column;
  std::vector<int> element;  // Without the other stages' outputs.
};

struct Program {
  u64 id = 0;  // Never used twice in a process.
  Graph graph;
  int result = 0;
  std::vector<int> results;  // That one, and then any derivatives.
  DType offset_type = DType::kInt32;
  std::vector<int> parameters;  // The source graph's node behind each of the first words.
  // Where each captured tensor's address and strides follow them; -1 if it is never read.
  std::vector<int> tensor_words;
  int word_count = 0;
  Stages stages;
  Stages packed_stages;  // For tiles whose rows are of several heads.
  std::optional<PairRead> pair_read;
};

// `narrow` marks the int64 nodes that 32 bits can hold. If it is empty, only the inputs are such.
Program lower(const Graph& source, std::span<const int> results, const std::vector<bool>& narrow,
              const std::optional<PairRead>& pair_read);

Stages hoist(const Graph& graph, std::span<const int> results, Dependence varies_by_row);

}  // namespace foveate
