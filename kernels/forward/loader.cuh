// One thread takes steps off the queue and starts their copies.
#pragma once

#include "kernels/forward/epilogue.cuh"
#include "kernels/forward/step_source.cuh"
#include "kernels/forward/storage.cuh"
#include "kernels/selected/bundles.cuh"

namespace foveate {

template <ForwardShape kShape>
FOVEATE_INLINE void load_query(const ForwardParams& params, const Task& task, const auto& step,
                               auto& tile, Barrier& loaded) {
  const Schedule& schedule = params.walk.schedule;
  if constexpr (kShape.inverted) {
    join_bundles<kShape.bundle_rows>(
        tile, params.query, task, schedule.packed_heads, loaded,
        [&](int bundle) { return gathered_query(step.picks[bundle]); });
    loaded.arrive();
  } else if constexpr (kShape.selects()) {
    join_bundles<kShape.bundle_rows>(tile, params.query, task, schedule.packed_heads, loaded);
    loaded.arrive();
  } else {
    const auto [batch, head, row] =
        RowPlaces<kShape>{params}.in_tensors({task.batch, task.first_head, task.first_query});
    const Coordinates first{row, head, batch};
    if constexpr (kShape.may_pack()) {
      tile.load(params.query, first, loaded, schedule.packed_heads * schedule.packed_queries);
    } else {
      tile.load(params.query, first, loaded, runs_of_rows<kShape.order()>(row));
    }
  }
}

template <class Element, ForwardShape kShape, class Score>
FOVEATE_INLINE void run_loader(const ParamsOf<kShape>& params, const Score& score,
                               ForwardStorage<Element, kShape, Score>& storage) {
  const Schedule& schedule = params.walk.schedule;
  typename decltype(storage.queue)::At queue_at;
  Cursor<kShape.query_stages()> query_at;
  StepSource<kShape> source(params);
  u32 tasks = 0;
  Task next_task;
  decltype(storage.first_step) next_step;
  storage.queue.pop(queue_at, next_task, next_step);
  storage.first_step = next_step;

  for (Cursor<kShape.stages> at;; at.advance()) {
    const Task task = next_task;
    const auto step = next_step;
    const auto load_values = [&, any = tasks > 0, values = source] {
      Barrier& loaded = storage.widening.template claim<true>(storage.value_ring, at);
      if (any) {
        if constexpr (kShape.tangents) {
          values.template join_tangents<true>(params, storage.tangents.value[at.stage], loaded);
        }
        values.template load<true>(params, storage.value[at.stage], loaded);
      } else {
        loaded.arrive();
      }
    };
    if (step.is(Step::kStop)) return load_values();

    if (step.is(Step::kFirstOfTask)) {
      source.begin_task(params, task.batch,
                        static_cast<u32>(task.first_head) / schedule.heads_per_key_head);
    }
    source.move_to(params, step.columns);
    storage.queue.pop(queue_at, next_task, next_step);
    Barrier& keys_loaded = storage.widening.template claim<false>(storage.key_ring, at);
    storage.next_steps[at.stage] = next_step;
    storage.bias.join_load(at.stage, params.bias, score,
                           RowPosition{task.batch, task.first_head, task.first_query},
                           step.columns.starts[0], keys_loaded);
    if constexpr (kShape.tangents) {
      source.template join_tangents<false>(params, storage.tangents.key[at.stage], keys_loaded);
    }
    if constexpr (kShape.eight_bits) source.join_scales(params, storage.scales[at], keys_loaded);
    source.template load<false>(params, storage.key[at.stage], keys_loaded);

    // The values go first only if the query must wait for the last task to be done with its own.
    constexpr bool kValuesFirst = !kShape.holds_whole_query() && kShape.query_stages() == 1;
    if (kValuesFirst) load_values();
    if (step.is(Step::kFirstOfTask)) {
      Barrier& loaded = storage.query_ring.claim(query_at);
      storage.tasks[tasks++ % kTaskSlots] = task;
      if constexpr (kShape.tangents) {
        storage.tangents.query[query_at.stage].join_load(
            params.tangents.query, {0, task.first_head, task.batch}, loaded,
            runs_of_rows<kShape.order()>(task.first_query));
      }
      load_query<kShape>(params, task, step, storage.query[query_at.stage], loaded);
      query_at.advance();
    }
    if (!kValuesFirst) load_values();
  }
}

}  // namespace foveate
