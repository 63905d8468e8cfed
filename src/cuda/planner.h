// Builds a plan on the device.
#pragma once

#include <cstddef>

#include "kernels/params/planner.h"
#include "src/cuda/queue.h"

namespace foveate::cuda {

struct PlannerInputs {
  const BoundFunction& mask;
  MaskBits bits{};              // They are read where they are given.
  const u32* needed = nullptr;  // See PlannerParams.
};

// What a plan follows from, beside its mask and its tiling. See PlannerParams.
struct PlanUse {
  bool transposed = false, upwards = false, has_diagonal = false;
};

// The layout of a plan's memory, which serves every mask that has one program.
class Planner {
 public:
  Planner(const Program& mask, const Tiling& tiling, PlanUse use = {});

  // For the plan and what it takes to build it.
  std::size_t bytes() const { return bytes_; }

  // With `stored`, as `refine` leaves it.
  Plan plan_in(std::byte* memory, StoredBits stored = {}) const;
  void build(const Queue& queue, const PlannerInputs& inputs, std::byte* memory) const;

  // The planner's tiling must be that of `bits`.
  void write_bits(const Queue& queue, const BoundFunction& mask, const MaskBits& bits) const;

  // For a long launch: evaluates a built plan's partial tiles into the slots of `stored`, and ranks
  // its rows by their work, right behind those.
  void refine(const Queue& queue, const PlannerInputs& inputs, std::byte* memory, StoredBits stored,
              int runs_per_step) const;
  int slots_for_bits(int runs_per_step) const;
  i64 words_to_refine(int slots) const { return slots * words_per_slot() + tiling_.rows(); }

 private:
  i64 words_per_slot() const {
    return tiling_.rows() * tiling_.tile_queries * StoredBits::kWordsPerQuery;
  }
  PlannerParams params_in(std::byte* memory, const PlannerInputs& inputs) const;
  void classify(const Queue& queue, const BoundFunction& mask, const PlannerParams& params) const;

  Tiling tiling_;
  PlanUse use_;
  bool coarsens_;
  MatchTables matches_;
  std::size_t kept_tiles_at_, cuts_at_, row_bounds_at_, column_bounds_at_, word_bounds_at_,
      matches_at_, bytes_ = 0;
};

}  // namespace foveate::cuda
