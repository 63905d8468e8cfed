// Ends a task for one consumer warp.
#pragma once

#include "kernels/forward/results.cuh"
#include "kernels/forward/storage.cuh"
#include "kernels/tile/softmax.cuh"

namespace foveate {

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
    return {task.batch, task.first_head + head, static_cast<int>(task.first_query + in_tile)};
  }

  // Stores the statistics, and yields the factors for `store_output`. It needs no output, so it
  // can run beside the task's last matmul.
  FOVEATE_INLINE void finish_rows(const Task& task, const OnlineSoftmax& softmax,
                                  float (&factors)[kThreadRows]) const {
    // The even lanes of a quad take the first row, and the odd lanes the second.
    const bool odd = threadIdx.x % 2 != 0;
    float sum = odd ? softmax.sum[1] : softmax.sum[0];
    sum += __shfl_xor_sync(kAllLanes, odd ? softmax.sum[0] : softmax.sum[1], 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    const float maximum = odd ? softmax.maximum[1] : softmax.maximum[0];
    const RowPosition at = position(task, odd);
    const bool write = threadIdx.x % kQuad < kThreadRows && is_real(at);
    float mine = 1;
    if (is_split()) {
      float2* statistics = reinterpret_cast<float2*>(params.results.split_statistics);
      if (write) statistics[split_row(task, at)] = {maximum, sum};
    } else {
      mine = finish_row(params, at, maximum, sum, write);
    }
    const float other = __shfl_xor_sync(kAllLanes, mine, 1);
    factors[0] = odd ? other : mine;
    factors[1] = odd ? mine : other;
  }

  FOVEATE_INLINE void store_output(const Task& task, Output& out) const {
    if constexpr (kShape.stages_output()) {
      storage.out.store_warp_rows(first_row, out, params.out,
                                  {task.first_query + first_row, task.first_head, task.batch});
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
