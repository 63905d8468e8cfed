// The terms of a mask that compare a query's label with a key's, as in `id[q] == id[kv]`.
#pragma once

#include <vector>

#include "kernels/params/matches.h"
#include "src/expr/program.h"

namespace foveate {

struct Match {
  int node;         // An equality or an inequality,
  int row, column;  // of these outputs of the two hoisted stages.
};

// The first kMostMatches of those that read a tensor.
std::vector<Match> matches_of(const Program& mask);

// Still without their memory. A grid so small that evaluating it costs less gets none.
MatchTables match_tables(const Program& mask, const Tiling& tiling, i64 least_pairs);

}  // namespace foveate
