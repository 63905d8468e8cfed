// What all families share in making and choosing attention's shapes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "src/cuda/problems.h"

namespace foveate::cuda {

// Adds to the fields that a family chooses those that follow from the problem.
ForwardShape completed(ForwardShape shape, const ForwardProblem& problem);
BackwardShape completed(BackwardShape shape, const BackwardProblem& problem);

// Such as "128x128-s2-regs" and "dkv-128x64-w8-s2". A name is a shape's identity in its family.
std::string name_of(const ForwardShape& shape);
std::string name_of(const BackwardShape& shape);
bool names_backward(std::string_view config);

inline bool reads_in_place(const ForwardProblem& problem) {
  return !problem.pools() && !problem.varlen && !problem.paged();
}
// Whether every task reads all tiles of keys.
inline bool shares_all_tiles(const ForwardProblem& problem) {
  return !problem.masked() && reads_in_place(problem);
}

// Whether low tiles, with packed heads and split keys, would do better: for want of rows, or also
// for the mask's small blocks.
bool has_few_rows(const ForwardProblem& problem);
bool wants_few_rows(const ForwardProblem& problem);

// A function's values need registers too, where its rows are queries.
inline int registers_beside_tiles(const BackwardShape& shape) {
  return (shape.plain_score != 0 || shape.by_key() ? 1 : 2) * kRegistersBesideTiles;
}

// With as many `copied_columns` as its registers seem to have room for.
BackwardShape with_copies(BackwardShape shape);

// Whether the mask changes within a tall tile's rows, and patches do not make up for that.
bool has_fine_rows(const BackwardProblem& problem, Pass pass);

// The family's candidates. Under deterministic algorithms, those whose results repeat.
std::vector<BackwardShape> allowed_shapes(const BackwardProblem& problem, Pass pass, int height);
// Of those, widest first, each with as many stages as fit.
std::vector<BackwardShape> deepest_shapes(const BackwardProblem& problem, Pass pass, int height);
// The same for all heights.
std::vector<BackwardShape> deepest_shapes(const BackwardProblem& problem, Pass pass);

}  // namespace foveate::cuda
