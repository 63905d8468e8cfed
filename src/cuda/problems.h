// Each operation's problem on one target, with the family of kernels that takes it. Equal problems
// get the same launch.
#pragma once

#include "src/common/hash.h"
#include "src/cuda/target.h"
#include "src/plan/sparse_backend.h"
#include "src/plan/work.h"

namespace foveate::cuda {

struct Family;

struct ForwardProblem : AttentionProblem {
  Target target;
  const Family* family;
  bool aligned_output;
  bool eight_bits = false;

  bool operator==(const ForwardProblem&) const = default;
};
ForwardProblem problem_of(const Target& target, const Attention& call);

struct BackwardProblem : GradientProblem {
  Target target;
  const Family* family;
  bool aligned_gradients;
  bool after_eight_bits = false;

  bool operator==(const BackwardProblem&) const = default;
};
BackwardProblem problem_of(const Target& target, const Attention& call, const Backward& backward);

struct GatherProblem {
  Target target;
  const Family* family;
  GatherJob job;
  DType dtype;
  i64 batches, key_rows;
  int queries, groups, heads_per_group, columns, slots, keys;
  int value_columns;
  RowFormat format;
  bool has_output, deterministic;
  int block_size;  // In selected attention, and else 0.
  bool own_values;
  SlotSource source;

  bool operator==(const GatherProblem&) const = default;

  i64 rows() const { return batches * queries * groups * heads_per_group; }
};
GatherProblem problem_of(const Target& target, const Gather& call, GatherJob job,
                         bool has_output = true);

struct IndexerProblem {
  Target target;
  const Family* family;
  DType dtype;
  i64 batches;
  int queries, heads, size, keys;  // The heads are one list's.
  int page_size = 0;
  int groups = 1, block_size = 1;
  IndexActivation activation = IndexActivation::kRelu;
  bool grouped_keys = false, scaled = false, sums_blocks = false;

  bool operator==(const IndexerProblem&) const = default;
};
IndexerProblem problem_of(const Target& target, const Indexing& call);

inline bool is_deterministic(const ForwardProblem& problem) { return problem.batch_invariant; }
inline bool is_deterministic(const BackwardProblem& problem) { return problem.deterministic; }
inline bool is_deterministic(const GatherProblem& problem) { return problem.deterministic; }
inline bool is_deterministic(const IndexerProblem& /*problem*/) { return false; }

// These take only what often differs.
inline u64 hash_of(const AttentionProblem& problem) {
  const auto [batches, heads, queries, keys] = problem.shape;
  return hash_numbers(batches, heads, queries, keys, problem.head_size, problem.programs.mask.id,
                      problem.programs.score.id);
}
inline u64 hash_of(const GatherProblem& problem) {
  return hash_numbers(problem.job, problem.batches, problem.queries, problem.slots, problem.keys);
}
inline u64 hash_of(const IndexerProblem& problem) {
  return hash_numbers(problem.batches, problem.queries, problem.keys);
}

}  // namespace foveate::cuda
