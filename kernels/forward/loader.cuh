// One thread takes steps off the queue and starts their copies.
#pragma once

#include "kernels/forward/epilogue.cuh"
#include "kernels/forward/storage.cuh"

namespace foveate {

// For a paged call, `at` holds the request's length, the head and the request. A piece that does
// not exist arrives as zeros. So do the values past the end, since 0 x NaN is NaN.
template <ForwardShape kShape, bool kOfValues>
FOVEATE_INLINE void load_step(const ForwardParams& params, auto& tile, Coordinates at,
                              const auto& keys, Barrier& done) {
  const TensorMap& map = kOfValues ? params.value : params.key;
  if constexpr (kShape.cluster > 1) {
    at.row = keys.starts[0];
    tile.template load_together<kShape.cluster>(map, at, done, rank_in_cluster() + kOfValues);
  } else if constexpr (kShape.page_size == 0) {
    tile.load(map, at, done, keys);
  } else {
    Pages pages = params.paging.pages;
    pages.size = kShape.page_size;
    KeyPlace places[kShape.tile_keys / kPieceRows];
    const int left = at.row - keys.starts[0];
    FOVEATE_UNROLL for (int first = 0; first < kShape.tile_keys; first += kPieceRows) {
      places[first / kPieceRows] =
          first < left ? pages.place(at.batch, keys.starts[0] + first) : KeyPlace{-1, 0};
    }
    done.arrive_expecting(sizeof tile);
    FOVEATE_UNROLL for (int first = 0; first < kShape.tile_keys; first += kPieceRows) {
      const auto [page, row] = places[first / kPieceRows];
      if (!kOfValues || left <= first || left >= first + kPieceRows) {
        tile.start_copies(map, {row, at.head, page}, done, first);
      } else {
#pragma unroll 1
        for (int i = 0; i < kPieceRows; ++i) {
          tile.start_copies(params.value_row, {row + i, at.head, first + i < left ? page : -1},
                            done, first + i);
        }
      }
    }
  }
}

template <class Element, ForwardShape kShape>
FOVEATE_INLINE void run_loader(const ForwardParams& params,
                               ForwardStorage<Element, kShape>& storage) {
  const Schedule& schedule = params.walk.schedule;
  typename decltype(storage.queue)::At queue_at;
  Cursor<kShape.query_stages()> query_at;
  Coordinates keys_at{};
  u32 tasks = 0;
  Task next_task;
  decltype(storage.first_step) next_step;
  decltype(next_step.columns) keys{};
  storage.queue.pop(queue_at, next_task, next_step);
  storage.first_step = next_step;

  for (Cursor<kShape.stages> at;; at.advance()) {
    const Task task = next_task;
    const auto step = next_step;
    const auto load_values = [&, any = tasks > 0, values_at = keys_at, values = keys] {
      Barrier& loaded = storage.value_ring.claim(at);
      if (any) {
        load_step<kShape, true>(params, storage.value[at.stage], values_at, values, loaded);
      } else {
        loaded.arrive();
      }
    };
    if (step.is(Step::kStop)) return load_values();

    keys = step.columns;
    if (step.is(Step::kFirstOfTask)) {
      keys_at.head = static_cast<u32>(task.first_head) / schedule.heads_per_key_head;
      keys_at.batch = task.batch;
      if constexpr (kShape.page_size > 0) {
        const Segment& segment = params.paging.segments[task.batch];
        keys_at.row = segment.keys, keys_at.batch = segment.request;
      }
    }
    storage.queue.pop(queue_at, next_task, next_step);
    Barrier& keys_loaded = storage.key_ring.claim(at);
    storage.next_steps[at.stage] = next_step;
    load_step<kShape, false>(params, storage.key[at.stage], keys_at, keys, keys_loaded);

    // The values go first only if the query must wait for the last task to be done with its own.
    constexpr bool kValuesFirst = !kShape.query_in_registers && kShape.query_stages() == 1;
    if (kValuesFirst) load_values();
    if (step.is(Step::kFirstOfTask)) {
      Barrier& loaded = storage.query_ring.claim(query_at);
      storage.tasks[tasks++ % kTaskSlots] = task;
      const auto [batch, head, row] =
          RowPlaces<kShape>{params}.in_tensors({task.batch, task.first_head, task.first_query});
      const Coordinates first{row, head, batch};
      if constexpr (kShape.packs_and_splits()) {
        storage.query[query_at.stage].load(params.query, first, loaded,
                                           schedule.packed_heads * schedule.packed_queries);
      } else {
        storage.query[query_at.stage].load(params.query, first, loaded,
                                           runs_of_rows<kShape.order()>(row));
      }
      query_at.advance();
    }
    if (!kValuesFirst) load_values();
  }
}

}  // namespace foveate
