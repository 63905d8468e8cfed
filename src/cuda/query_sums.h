// Where the query's sums and their keepers' counters lie in a launch's scratch.
#pragma once

#include "src/cuda/walk.h"

namespace foveate::cuda {

class QuerySumsLayout {
 public:
  QuerySumsLayout() = default;  // For a call without them.
  QuerySumsLayout(const BackwardShape& tile, const WalkLayout& walk, ScratchLayout& scratch);

  // What must be cleared before the launch: the counters, and the first of the sums behind them.
  Room<float> zeros() const { return zeros_; }
  QuerySumsTable table_in(const Scratch& scratch) const;

 private:
  u32 strips_ = 0, ahead_ = 0, finishers_ = 0;
  Room<u32> lots_drawn_, lots_cleared_, blocks_past_, finished_to_;
  Room<float> sums_, zeros_;
};

}  // namespace foveate::cuda
