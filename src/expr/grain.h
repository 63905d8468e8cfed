#pragma once

#include "src/expr/graph.h"

namespace foveate {

// A guess at how finely a mask is patterned: it may keep other keys every so many queries, and
// keep or skip so many keys at a time. 0 where its form suggests nothing.
struct Grain {
  i64 queries = 0, keys = 0;
  bool of_grid = false;  // It comes from `kv % n`, where no table bounds the size of the plan.
  i64 line = 0;          // That n, if `q % n` occurs too.

  // A row's keys both start and end anywhere, as in a window to both sides or a document that is
  // not causal. Tiles that start near them then take fewer steps.
  bool loose_ends = false;

  bool operator==(const Grain&) const = default;

  Grain transposed() const { return {keys, queries, of_grid, line, loose_ends}; }
};

Grain grain_of(const Graph& graph, int result);

}  // namespace foveate
