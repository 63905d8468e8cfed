// From a function's instructions to a typed graph, by PyTorch's promotion rules.
#pragma once

#include <vector>

#include "src/expr/graph.h"

namespace foveate {

// One index into one axis of a captured tensor.
struct Access {
  int instruction;  // That gives the index.
  int node;         // The same in the graph.
  int tensor, axis;
};

struct TypedFunction {
  Graph graph;
  int result = 0;
  DType dtype = DType::kBool;
  std::vector<Access> accesses;
};

TypedFunction assign_types(const Function& function);

}  // namespace foveate
