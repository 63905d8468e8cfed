// One thread takes steps off the queue and starts their copies.
#pragma once

#include "kernels/forward/storage.cuh"

namespace foveate {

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
        storage.value[at.stage].load(params.value, values_at, loaded, values);
      } else {
        loaded.arrive();
      }
    };
    if (step.is(Step::kStop)) return load_values();

    keys = step.columns;
    if (step.is(Step::kFirstOfTask)) {
      keys_at.head = static_cast<u32>(task.first_head) / schedule.heads_per_key_head;
      keys_at.batch = task.batch;
    }
    storage.queue.pop(queue_at, next_task, next_step);
    Barrier& keys_loaded = storage.key_ring.claim(at);
    storage.next_steps[at.stage] = next_step;
    storage.key[at.stage].load(params.key, keys_at, keys_loaded, keys);

    // The values go first only if the query must wait for the last task to be done with its own.
    constexpr bool kValuesFirst = !kShape.query_in_registers && kShape.query_stages() == 1;
    if (kValuesFirst) load_values();
    if (step.is(Step::kFirstOfTask)) {
      Barrier& loaded = storage.query_ring.claim(query_at);
      storage.tasks[tasks++ % kTaskSlots] = task;
      const Coordinates first{task.first_query, task.first_head, task.batch};
      if constexpr (kShape.packs_and_splits()) {
        storage.query[query_at.stage].load(params.query, first, loaded,
                                           schedule.packed_heads * schedule.packed_queries);
      } else {
        storage.query[query_at.stage].load(params.query, first, loaded,
                                           runs_of_rows<kShape.order()>(task.first_query));
      }
      query_at.advance();
    }
    if (!kValuesFirst) load_values();
  }
}

}  // namespace foveate
