// Ends a task for one consumer warp.
#pragma once

#include "kernels/forward/storage.cuh"
#include "kernels/tile/results.cuh"
#include "kernels/tile/user_functions.cuh"

namespace foveate {

FOVEATE_INLINE i64 row_number(const Schedule& schedule, RowPosition at) {
  return (i64{at.batch} * schedule.heads + at.head) * schedule.queries + at.query;
}

template <class Element, ForwardShape kShape>
struct Epilogue {
  using Output = Accumulator<kShape.value_size>;

  const ForwardParams& params;
  ForwardStorage<Element, kShape>& storage;
  int first_row;  // The warp's, in the tile.

  // Where one of the thread's rows lies. Padding gets a real head and a query past the end.
  FOVEATE_INLINE RowPosition position(const Task& task, int row) const {
    u32 in_tile = first_row + row_in_warp(row);
    int head = 0;
    if constexpr (kShape.packs_and_splits()) {
      head =
          min(in_tile / params.walk.schedule.packed_queries, params.walk.schedule.packed_heads - 1);
      in_tile -= head * params.walk.schedule.packed_queries;
    }
    return {task.batch, task.first_head + head, query_of(task, in_tile)};
  }

  // Stores the statistics, and yields the factors for `store_output`. It needs no output, so it
  // can run beside the task's last matmul.
  FOVEATE_INLINE void finish_rows(const Task& task, const OnlineSoftmax& softmax,
                                  float (&factors)[kThreadRows]) const {
    const Schedule& schedule = params.walk.schedule;
    const RowPosition at = position(task, row_to_finish());
    foveate::finish_rows(params.results, softmax, {row_number(schedule, at), at.head}, is_real(at),
                         task.split, kShape.packs_and_splits() ? schedule.splits : 1, factors);
  }

  FOVEATE_INLINE void store_output(const Task& task, Output& out) const {
    if constexpr (kShape.stages_output()) {
      storage.out.store_warp_rows(first_row, out, params.out,
                                  {query_of(task, first_row), task.first_head, task.batch});
    } else {
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        const RowPosition at = position(task, row);
        if (!is_real(at)) continue;
        if (is_split()) {
          store_row(params.results.split_out + split_row(task, at) * params.results.out.columns,
                    out, row);
        } else {
          store_row(params.results.out.row<Element>(at.batch, at.head, at.query), out, row);
        }
      }
    }
  }

 private:
  FOVEATE_INLINE static int query_of(const Task& task, u32 row) {
    return kShape.order().query_of(task.first_query + row);
  }
  FOVEATE_INLINE bool is_split() const {
    return kShape.packs_and_splits() && params.walk.schedule.splits > 1;
  }
  FOVEATE_INLINE bool is_real(RowPosition at) const {
    return static_cast<u32>(at.query) < static_cast<u32>(params.walk.schedule.queries);
  }
  FOVEATE_INLINE i64 split_row(const Task& task, RowPosition at) const {
    return row_number(params.walk.schedule, at) * params.walk.schedule.splits + task.split;
  }

  template <class Stored>
  FOVEATE_INLINE void store_row(Stored* to, Output& out, int row) const {
    out.template store_row<kShape.aligned_output>(row, to, params.results.out.columns);
  }
};

}  // namespace foveate
