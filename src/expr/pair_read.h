#pragma once

#include <optional>

#include "src/expr/graph.h"

namespace foveate {

// A read such as `bias[h, q, kv]`: its last two indices are the query and the key themselves, and
// at most two others follow from the batch and the head. So a tile's entries form a box.
struct PairRead {
  int load;
  int lines, entries;  // The nodes for the sizes of the last two axes.
  bool along_keys;     // Whether the key is the last index.
  Dependence slice_varies;
  int derivative = -1;  // Its place among the reads that are differentiated, if it is one.
};

// The first that `result` needs. In a mask it is one of booleans, and in a score one of 16 or 32
// bits of floating point.
std::optional<PairRead> pair_read_of(const Graph& graph, int result);

}  // namespace foveate
