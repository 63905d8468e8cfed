// The arguments of `merge_states`. All is contiguous.
#pragma once

#include "kernels/base.h"

namespace foveate {

struct MergeParams {
  const void* outs;   // [part][row][column]
  const float* lses;  // [part][row]
  void* out;
  float* lse;
  i64 rows;
  int parts, columns;

  static constexpr int kWarpColumns = 128, kThreads = 128;
  FOVEATE_INLINE int warps_per_row() const { return greater(1, ceil_div(columns, kWarpColumns)); }
};

}  // namespace foveate
