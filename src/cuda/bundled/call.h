// A call of selected attention as Hopper's main loops see it. See kernels/params/lists.h.
#pragma once

#include <numeric>

#include "kernels/params/lists.h"
#include "src/cuda/family.h"
#include "src/cuda/selected.h"

namespace foveate::cuda::bundled {

constexpr int kTileRows = 2 * kWarpgroupRows;

class Call {
 public:
  Call(const Target& target, const Selected& selected, const BlockSets& sets);

  static bool is_possible(const Target& target, const Selected& selected);

  const Selected& selected;
  Bundles bundles;
  Lists lists;
  BoundFunction mask, score;  // The lists do the first one's work.

  i64 streams() const { return i64{selected.batches()} * lists.groups; }
  int rows() const { return selected.queries() * bundles.rows; }  // Of a stream.
  // So many tiles of keys at most meet one query.
  int tiles_per_query(int tile_keys) const;
  // What one round of a launch over the choosers may take.
  i64 scratch_budget() const;

  ForwardProblem forward_problem() const;
  BackwardProblem backward_problem() const;

  // For tasks that are tiles of queries.
  Walk walk_of_unions(const Queue& queue) const;
  u32 count_blocks(const Walk& walk) const;

  TensorMap map_of_bundles(const TensorView& tensor) const;
  TensorMap map_of_keys(TensorView tensor, int rows) const;

 private:
  AttentionProblem problem() const;

  const Target& target_;
};

// The longest runs of a tile that lie within one block each.
inline int run_of(const Selected& selected, int tile_keys) {
  return std::gcd(selected.block_size, tile_keys);
}

}  // namespace foveate::cuda::bundled
