// Builds a plan on the device.
#pragma once

#include <cstddef>

#include "src/cuda/modules.h"

namespace foveate::cuda {

class Planner {
 public:
  // With `ordered`, the plan also ranks its rows by their work.
  Planner(const BoundFunction& mask, const Tiling& tiling, bool ordered);

  // For the plan and what it takes to build it.
  std::size_t bytes() const { return bytes_; }
  // Equal for equal plans, if the mask reads no tensor.
  std::string key() const;

  Plan plan_in(std::byte* memory) const;
  void build(const Target& target, const jit::Stream& stream, std::byte* memory) const;

 private:
  const BoundFunction& mask_;
  Tiling tiling_;
  bool ordered_;
  std::size_t order_at_, kept_tiles_at_, row_bounds_at_, column_bounds_at_, bytes_ = 0;
};

}  // namespace foveate::cuda
