// Where a backward task's tensors and terms lie.
#pragma once

#include "kernels/params/backward.h"
#include "kernels/walk/steps.cuh"

namespace foveate {

template <bool kOfKeys>
FOVEATE_INLINE Coordinates coordinates_of(const BackwardParams& params, const Task& task, int row) {
  const u32 head = task.first_head;
  return {row, static_cast<int>(kOfKeys ? head / params.walk.schedule.heads_per_key_head : head),
          task.batch};
}

template <BackwardShape kShape>
FOVEATE_INLINE const StridedRows& d_products_of(const BackwardParams& params) {
  return kShape.by_key() ? params.d_key : params.d_query;
}

FOVEATE_INLINE i64 terms_at(const BackwardParams& params, const Task& task, u32 query) {
  return (i64{task.batch} * params.query_heads + task.first_head) * params.terms.padded_queries +
         query;
}

// Where the columns are queries.
template <int kColumns>
struct alignas(16) ColumnTerms {
  float lse[kColumns], delta[kColumns];
};

}  // namespace foveate
