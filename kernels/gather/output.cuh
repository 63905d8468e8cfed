// How a task's rows leave their registers.
#pragma once

#include "kernels/gather/task.cuh"
#include "kernels/tile/results.cuh"

namespace foveate {

// Stores the statistics, and gives the output's factors. `row` is `row_to_finish()`'s.
FOVEATE_INLINE void finish_task(const GatherParams& params, const OnlineSoftmax& softmax,
                                const TaskRow& row, int split, float (&factors)[kThreadRows]) {
  const GatherSchedule& schedule = params.schedule;
  finish_rows(params.results, softmax, {row.statistic(schedule), row.head, row.number(schedule)},
              row.real, split, schedule.splits, factors);
}

// The whole warp calls this. Only the first kColumns are there.
template <int kColumns, int kPadded, class Stored>
FOVEATE_INLINE void write_row(Accumulator<kPadded>& from, int row, Stored* to, bool real) {
  if constexpr (kColumns >= kPadded) {
    from.stream_row(row, to, real);
  } else if (real) {
    from.template store_row<true>(row, to, kColumns);
  }
}

// `place_of(row)` says where each of the thread's rows belongs.
template <class Element, int kValueColumns, int kPadded>
FOVEATE_INLINE void store_output(const GatherParams& params, Accumulator<kPadded>& out,
                                 const float (&factors)[kThreadRows], auto place_of, int split,
                                 int first_column = 0) {
  const Results& results = params.results;
  if (results.out.data == nullptr || !__any_sync(kAllLanes, place_of(0).real || place_of(1).real))
    return;
  out.scale_rows(factors);
  FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
    const TaskRow place = place_of(row);
    const i64 number = place.number(params.schedule);
    if (params.schedule.splits == 1) {
      Element* to = static_cast<Element*>(results.out.data) + number * kValueColumns;
      write_row<kValueColumns>(out, row, to + first_column, place.real);
    } else {
      float* to = results.split_out + (number * params.schedule.splits + split) * kValueColumns;
      write_row<kValueColumns>(out, row, to + first_column, place.real);
    }
  }
}

}  // namespace foveate
