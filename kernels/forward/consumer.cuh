// The attention loop. Each step starts its own Q K^T and the P V of the step before, and runs its
// softmax beside that second matmul. The loop runs on across tasks, so one task's last matmul and
// epilogue overlap the next one's start.
#pragma once

#include "kernels/forward/epilogue.cuh"
#include "kernels/tile/matmul.cuh"

namespace foveate {

// Warpgroups start their matmuls in turn, so that one's softmax hides behind another's matmuls.
template <int kWarpgroups>
struct Turns {
  int group;

  FOVEATE_INLINE void begin() const {
    if (group == kWarpgroups - 1) pass();
  }
  FOVEATE_INLINE void take() const {
    if constexpr (kWarpgroups > 1) named_barrier_wait<256>(1 + group);
  }
  FOVEATE_INLINE void pass() const {
    if constexpr (kWarpgroups > 1) named_barrier_arrive<256>(1 + (group + 1) % kWarpgroups);
  }
};

template <class Element, ForwardShape kShape, class Mask, class Score>
FOVEATE_INLINE void run_consumer(const ForwardParams& params, const Mask& mask, const Score& score,
                                 ForwardStorage<Element, kShape>& storage, int warp) {
  const Turns<kShape.warpgroups> turns{warp / 4};
  const Epilogue<Element, kShape> epilogue{params, storage, warp * kWarpRows};
  const auto task = [&](u32 number) -> const Task& { return storage.tasks[number % kTaskSlots]; };

  RegisterTile<Element, kShape.head_size> query;
  Accumulator<kShape.tile_keys> scores;
  // The very first P V has no step before it. It multiplies these by stale memory, to be
  // overwritten: ptxas would serialise a matmul that ran only sometimes.
  RegisterTile<Element, kShape.tile_keys> weights;
  Accumulator<kShape.value_size> out;
  scores.clear(), out.clear(), weights.round_from(scores);
  OnlineSoftmax softmax{};
  OnRows<Score> score_rows{};

  Cursor<kShape.stages> at;
  Cursor<kShape.query_stages()> query_at;
  u32 tasks_begun = 0;
  bool accumulate = false;

  turns.begin();
  for (;; at.advance()) {
    storage.key_ring.await(at);
    Step step = storage.steps[at.stage];
    step.flags = uniform(step.flags);
    if (step.is(Step::kStop)) break;
    const bool first = step.is(Step::kFirstOfTask);
    if (first) {
      storage.query_ring.await(query_at);
      if constexpr (kShape.query_in_registers) {
        storage.query[query_at.stage].read_warp_rows(epilogue.first_row, query);
      }
    }

    turns.take();
    if constexpr (kShape.query_in_registers) {
      start_times_transposed(scores, query, storage.key[at.stage]);
    } else {
      start_times_transposed(scores,
                             storage.query[query_at.stage].by_columns(turns.group * kWarpgroupRows),
                             storage.key[at.stage]);
    }
    storage.value_ring.await(at);
    start_times(out, weights, storage.value[at.stage], accumulate);
    turns.pass();

    // What needs no scores is done while the tensor cores make them.
    float normalisers[kThreadRows] = {};
    if (first) {
      if (tasks_begun > 0) epilogue.finish_rows(task(tasks_begun - 1), softmax, normalisers);
      softmax.reset();
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        score_rows.move_to(score, row, epilogue.position(task(tasks_begun), row));
      }
      ++tasks_begun;
    }
    KeptBits<kShape.tile_keys> kept{};
    if (step.is(Step::kPartial)) {
      OnRows<Mask> mask_rows;
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        mask_rows.move_to(mask, row, epilogue.position(task(tasks_begun - 1), row));
      }
      kept.evaluate(mask, mask_rows, step.first_key, params.schedule.keys);
    }

    await_matmul<1>(scores);
    storage.key_ring.release_for_warp(at);
    if (kShape.query_in_registers ? first : step.is(Step::kLastOfTask)) {
      storage.query_ring.release_for_warp(query_at);
      query_at.advance();
    }
    modify_scores(scores, score, score_rows, step.first_key);
    if (step.is(Step::kPartial)) kept.apply(scores);
    softmax.update(scores, params.exponent_scale, params.maximum_slack);

    // Passes at once. Its loop keeps ptxas from moving the next wait above the softmax.
    storage.value_ring.await(at);
    await_matmul<0>(out);
    storage.value_ring.release_for_warp(at);
    weights.round_from(scores);
    if (first) {
      out.scale_rows(normalisers);
      if (tasks_begun > 1) epilogue.store_output(task(tasks_begun - 2), out);
    } else if (softmax.grew) {
      out.scale_rows(softmax.rescale);
    }
    accumulate = !first;
  }

  storage.value_ring.await(at);
  start_times(out, weights, storage.value[at.stage], accumulate);
  float normalisers[kThreadRows];
  epilogue.finish_rows(task(tasks_begun - 1), softmax, normalisers);
  await_matmul<0>(out);
  out.scale_rows(normalisers);
  epilogue.store_output(task(tasks_begun - 1), out);
  if constexpr (kShape.stages_output()) await_tma_stores();
}

}  // namespace foveate
