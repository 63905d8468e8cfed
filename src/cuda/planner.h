// Builds a plan on the device.
#pragma once

#include <cstddef>
#include <utility>

#include "kernels/params/planner.h"
#include "src/cuda/queue.h"

namespace foveate::cuda {

class Planner {
 public:
  // It reads `bits` where they are given. With `transposed`, their keys are the plan's rows.
  Planner(const BoundFunction& mask, const Tiling& tiling, const MaskBits& bits = {},
          bool transposed = false);

  // For the plan and what it takes to build it.
  std::size_t bytes() const { return bytes_; }
  // Equal for equal plans, if the mask reads no tensor.
  std::string key() const;

  Plan plan_in(std::byte* memory) const;
  // See PlannerParams for `needed`.
  void build(const Queue& queue, std::byte* memory, const u32* needed = nullptr) const;

  // The planner's tiling must be that of `bits`.
  void write_bits(const Queue& queue, const MaskBits& bits) const;

  // For a long launch: ranks the rows of a built plan by their work and, with `store_bits`,
  // evaluates partial tiles. Both go to scratch memory.
  std::pair<Plan, StoredBits> refine(const Queue& queue, std::byte* memory, bool store_bits,
                                     int runs_per_step) const;

 private:
  PlannerParams params_in(std::byte* memory) const;
  void classify(const Queue& queue, const PlannerParams& params) const;

  const BoundFunction& mask_;
  Tiling tiling_;
  MaskBits bits_;
  bool transposed_;
  MatchTables matches_;
  std::size_t kept_tiles_at_, row_bounds_at_, column_bounds_at_, word_bounds_at_, matches_at_,
      bytes_ = 0;
};

}  // namespace foveate::cuda
