#pragma once

#include "src/expr/graph.h"

namespace foveate {

// A guess at how finely a mask is patterned: it may keep other keys every so many queries, and
// keep or skip so many keys at a time. 0 where its form suggests nothing.
struct Grain {
  i64 queries = 0, keys = 0;
  i64 key_line = 0;  // The n, if it comes from `kv % n`. No table then bounds the size of the plan.
  i64 line = 0;      // That n, if `q % n` occurs too.

  // A row's keys both start and end somewhere, as in a window or a document. Tiles that start near
  // them take fewer steps, unless one end is the diagonal and the rows end on the tiles' grid.
  bool two_ends = false;
  bool loose_ends = false;  // Neither is the diagonal.

  bool operator==(const Grain&) const = default;

  // Whether tiles of any size follow it about as well.
  bool is_smooth() const { return queries == 0 && keys == 0 && !loose_ends; }
  Grain transposed() const { return {keys, queries, key_line, line, two_ends, loose_ends}; }
};

// With fewer lines, a row's keys are a few long runs, which whole tiles follow well.
constexpr i64 kFewestLines = 4;

Grain grain_of(const Graph& graph, int result);

// No guess: the n, if the result sees the head only as `h // n`. It is 0 if it does not see it.
i64 heads_alike(const Graph& graph, int result);

}  // namespace foveate
