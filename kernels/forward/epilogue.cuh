// Where a strip of 16 rows lies, and how its task ends.
#pragma once

#include "kernels/params/forward.h"
#include "kernels/tile/results.cuh"
#include "kernels/tile/user_functions.cuh"
#include "kernels/walk/steps.cuh"

namespace foveate {

// Rows are numbered as the functions see them. Those of a varlen call lie elsewhere in its tensors.
template <ForwardShape kShape>
struct RowPlaces {
  const ForwardParams& params;

  // Padding gets a real head and a query past the end.
  FOVEATE_INLINE RowPosition position(const Task& task, u32 in_tile) const {
    const Schedule& schedule = params.walk.schedule;
    if constexpr (kShape.inverted) return {0, 0, static_cast<int>(task.first_query + in_tile)};
    if constexpr (kShape.selects()) {
      const Bundles bundles{kShape.bundle_rows, schedule.packed_heads};
      const int row = task.first_query + in_tile;
      const auto [query, head, batch] = bundles.in_tensors({row, task.first_head, task.batch});
      return bundles.is_head(row) ? RowPosition{batch, head, query}
                                  : RowPosition{batch, 0, schedule.queries};
    }
    int head = 0;
    if constexpr (kShape.is_low()) {
      head = min(in_tile / schedule.packed_queries, schedule.packed_heads - 1);
      in_tile -= head * schedule.packed_queries;
    } else if constexpr (kShape.heads > 1) {
      head = in_tile / kShape.tile_queries(), in_tile %= kShape.tile_queries();
    }
    return {task.batch, task.first_head + head,
            static_cast<int>(kShape.order().query_of(task.first_query + in_tile))};
  }
  FOVEATE_INLINE bool is_real(RowPosition at) const {
    return static_cast<u32>(at.query) < params.segment<kShape.varlen>(at.batch).queries;
  }
  FOVEATE_INLINE i64 number(RowPosition at) const {
    const Schedule& schedule = params.walk.schedule;
    return (i64{at.batch} * schedule.heads + at.head) * schedule.queries + at.query;
  }
  FOVEATE_INLINE RowPosition in_tensors(RowPosition at) const {
    const Segment segment = params.segment<kShape.varlen>(at.batch);
    return {segment.request, at.head, segment.first_row + at.query};
  }
  template <class Element>
  FOVEATE_INLINE Element* row(const StridedRows& rows, RowPosition at) const {
    at = in_tensors(at);
    return rows.row<Element>(at.batch, at.head, at.query);
  }
  FOVEATE_INLINE ResultRow result_row(RowPosition at) const {
    const auto [request, head, row] = in_tensors(at);
    return {kShape.varlen ? params.varlen.lse_index(request, head, row) : number(at), head,
            number(at)};
  }
};

template <class Element, ForwardShape kShape>
struct Epilogue {
  const ForwardParams& params;
  int first_row;  // The strip's, in the tile.

  FOVEATE_INLINE RowPosition start(const Task& task) const {
    return places().position(task, first_row);
  }
  // Of one of the thread's rows.
  FOVEATE_INLINE RowPosition position(const Task& task, int row) const {
    if constexpr (kShape.is_low() || kShape.selects())
      return places().position(task, first_row + row_in_warp(row));
    const auto [batch, head, query] = start(task);
    return {batch, head, static_cast<int>(static_cast<u32>(query) + row_in_warp(row))};
  }

  // The last rows of a cut tile belong to the next.
  FOVEATE_INLINE bool owns(const Task& task, RowPosition at) const {
    return kShape.is_cut ? at.query - task.first_query < task.queries : places().is_real(at);
  }
  // Whether all 16 rows may be sent, as far as the tensor has them.
  FOVEATE_INLINE bool owns_strip(const Task& task) const {
    return !kShape.is_cut || first_row + kWarpRows <= task.queries;
  }

  template <class Functor>
  FOVEATE_INLINE auto on_rows(const Functor& functor, const Task& task) const {
    return OnRows<Functor, kShape.is_low()>::at(functor,
                                                [&](int row) { return position(task, row); });
  }

  // Stores the statistics, and yields the factors for `store_output`. It needs no output, so it
  // can run beside the task's last matmul.
  FOVEATE_INLINE void finish_rows(const Task& task, const OnlineSoftmax& softmax,
                                  float (&factors)[kThreadRows]) const {
    const RowPosition at = position(task, row_to_finish());
    foveate::finish_rows(params.results, softmax, places().result_row(at), owns(task, at),
                         task.split, splits(), factors);
  }

  template <int kWidth>
  FOVEATE_INLINE void store_output(const Task& task, Accumulator<kWidth>& out,
                                   int first_column = 0) const {
    store_in(params.results.out, task, out, first_column);
  }

  template <int kWidth>
  FOVEATE_INLINE void store_in(const StridedRows& tensor, const Task& task,
                               Accumulator<kWidth>& out, int first_column) const {
    const Results& results = params.results;
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const RowPosition at = position(task, row);
      if (!owns(task, at)) continue;
      const auto store = [&](auto* to) {
        out.template store_row < kShape.aligned_output,
            kWidth<kShape.value_size ? kWidth : 16>(row, to + first_column,
                                                    results.out.columns - first_column);
      };
      if (splits() > 1) {
        store(results.split_out +
              (places().number(at) * splits() + task.split) * results.out.columns);
      } else {
        store(places().template row<Element>(tensor, at));
      }
    }
  }

  FOVEATE_INLINE RowPlaces<kShape> places() const { return {params}; }

 private:
  FOVEATE_INLINE int splits() const { return kShape.may_split() ? params.walk.schedule.splits : 1; }
};

}  // namespace foveate
