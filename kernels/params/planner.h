// The arguments of the kernels that evaluate a mask.
#pragma once

#include "kernels/params/mask_bits.h"
#include "kernels/params/matches.h"

namespace foveate {

struct PlannerParams {
  Plan plan;
  void* row_bounds;     // [slice][query tile]. Not for cut tiles.
  void* column_bounds;  // [slice][key tile]
  void* word_bounds;    // [slice][word]: the hull of its tiles' bounds. Null for short rows.
  MatchTables matches;
  MaskBits mask_bits;
  bool transposed;  // Whether this plan's rows are those bits' keys.
  StoredBits stored_bits;
  int runs_per_step;  // How many of the plan's tiles the kernel gathers into one of its own.
  int ordering_blocks, blocks_per_row;  // How `foveate_refine` shares out its two jobs.
  const u32* needed = nullptr;          // If given, nobody reads the plan where this holds 0.
  bool upwards = false;                 // The order of the kernel's steps.
  bool has_diagonal = false;            // Whether cut tiles' keys end with their queries.

  FOVEATE_INLINE bool is_needed() const { return needed == nullptr || *needed != 0; }
};
constexpr int kPlannerThreads = 256;
constexpr int kBytesPerBound = 16;

}  // namespace foveate
