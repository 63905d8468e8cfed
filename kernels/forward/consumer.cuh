// The attention loop. Each step starts its own Q K^T and the P V of the step before; its mask and
// score function run beside those, and its softmax beside another warpgroup's. The loop runs on
// across tasks, so one task's last matmul and epilogue overlap the next one's start.
#pragma once

#include "kernels/forward/pooling.cuh"
#include "kernels/forward/storage.cuh"
#include "kernels/forward/tangents.cuh"
#include "kernels/tile/matmul.cuh"
#include "kernels/tile/turns.cuh"

namespace foveate {

template <class Element, ForwardShape kShape, class Mask, class Score, class Dropout>
FOVEATE_INLINE void run_consumer(const ParamsOf<kShape>& params, const Mask& mask,
                                 const Score& score, const Dropout& dropout,
                                 ForwardStorage<Element, kShape, Score>& storage, int warp) {
  const Turns<kShape.takes_turns() ? kShape.warpgroups : 1> turns{warp / 4};
  const Epilogue<Element, kShape> epilogue{params, warp * kWarpRows};
  const auto task = [&](u32 number) -> const Task& { return storage.tasks[number % kTaskSlots]; };

  using Storage = ForwardStorage<Element, kShape, Score>;
  HeldColumns<typename Storage::KeyElement, kShape.held_columns()> query;
  Accumulator<kShape.tile_keys> scores;
  // The very first P V has no step before it. It multiplies these by stale memory, to be
  // overwritten: ptxas would serialise a matmul that ran only sometimes.
  typename Storage::Weights weights{};
  Accumulator<kShape.value_size> out;
  scores.clear(), out.clear();
  OnlineSoftmax softmax{};
  Pooling<kShape> pooling(params, warp);
  OnRows<Score, kShape.is_low()> score_rows{};
  Choose<kShape.tangents, Tangents<Element, kShape, kShape.value_size>, NoTangents> tangents;
  if constexpr (kShape.tangents) tangents.clear();
  // False, but the compiler cannot know. See byte_output.cuh.
  const bool never = kShape.eight_bits && params.exponent_scale < 0;
  EightBits<kShape> bytes(storage, never);
  auto& products = bytes.products_or(scores);

  Cursor<kShape.stages> at;
  Cursor<kShape.query_stages()> query_at;
  u32 tasks_begun = 0;
  bool accumulate = false;

  const auto start_output = [&](bool has_values = false) {
    if (!has_values) storage.value_ring.await(at);
    if constexpr (kShape.values_first) {
      bytes.output.make(out, softmax, weights, storage.value[at.stage], scores, products);
    } else if constexpr (kShape.eight_bits) {
      bytes.output.start(weights, storage.value[at.stage]);
    } else {
      start_times(out, weights, storage.value[at.stage], accumulate);
    }
    if constexpr (kShape.tangents) {
      start_sum_of_two(tangents.out, weights, storage.tangents.value[at.stage], tangents.weights,
                       storage.value[at.stage], accumulate);
    }
  };
  const auto await_output = [&] {
    if constexpr (kShape.eight_bits) {
      bytes.output.await();
    } else {
      await_matmul<0>(out);
    }
    if constexpr (kShape.tangents) tangents.out.pin();
  };
  // What a task's output is still to be multiplied by, and how its tangent is to be shifted.
  struct Ending {
    float normalisers[kThreadRows], shifts[kThreadRows];
  };
  const auto finish_rows = [&](const Task& of, Ending& ending) {
    epilogue.finish_rows(of, softmax, ending.normalisers);
    if constexpr (kShape.tangents)
      tangents.finish_rows(params, epilogue, of, softmax, ending.shifts);
  };
  const auto store_output = [&](const Task& of, const Ending& ending) {
    if constexpr (kShape.stages_output()) {
      if (!epilogue.owns_strip(of)) return epilogue.store_output(of, out);
      const auto [batch, head, query] = epilogue.start(of);
      storage.out.store_warp_rows(epilogue.first_row, out, params.out, {query, head, batch});
    } else {
      epilogue.store_output(of, out);
    }
    if constexpr (kShape.tangents) {
      tangents.store_output(params.tangents, epilogue, of, out, ending.normalisers, ending.shifts);
    }
  };

  // For a task whose rows' sums are whole.
  const auto end_task = [&](const Task& of) {
    Ending ending;
    finish_rows(of, ending);
    if constexpr (!kShape.eight_bits) await_output();
    out.scale_rows(ending.normalisers);
    store_output(of, ending);
  };

  turns.begin();
  if constexpr (kShape.values_first) {
    storage.value_ring.await(at), storage.value_ring.release_for_warp(at);
  }
  storage.key_ring.await(at);
  // In 8 bits each branch and each wait shows, so a usual step has as few as it can.
  constexpr bool kReleasesQueryLate = kShape.eight_bits && kShape.query_stages() > 1;
  const auto release_query = [&] {
    storage.query_ring.release_for_warp(query_at), query_at.advance();
  };
  bool has_tiles = false;
  for (auto step = with_uniform_flags(storage.first_step.of_warp()); !step.is(Step::kStop);) {
    const bool first = step.is(Step::kFirstOfTask);
    KeptBits<kShape.tile_keys> kept{};
    const auto load_bits = [&] {
      kept.load(
          params.walk.stored_bits.of_tile(step.slot(), kShape.tile_queries()),
          kShape.heads > 1 ? (threadIdx.x - 128) % (2 * kShape.tile_queries()) : threadIdx.x - 128);
    };
    if (!kShape.selects() && !kShape.eight_bits && step.is(Step::kStoredBits)) load_bits();
    if (first | !has_tiles) {
      if (first) {
        if (kReleasesQueryLate && tasks_begun > 0) release_query();
        storage.query_ring.await(query_at);
        if constexpr (kShape.query_in_registers) {
          storage.query[query_at.stage].read_warp_rows(epilogue.first_row, query);
        }
        if constexpr (kShape.eight_bits) {
          bytes.weights.begin_task(params, epilogue, task(tasks_begun));
        }
      }
      storage.key_ring.await(at);
      if constexpr (kShape.eight_bits && !kShape.values_first) storage.value_ring.await(at);
    }
    if constexpr (kShape.eight_bits) bytes.weights.mark_if_irregular(step, storage.scales[at]);
    turns.take();
    const auto own_rows = [&](const auto& tiles) {
      return tiles[query_at.stage].by_columns(turns.group * kWarpgroupRows);
    };
    start_times_transposed(products, own_rows(storage.query), storage.key[at.stage], query,
                           kShape.values_first && never);
    if constexpr (kShape.tangents) {
      start_sum_of_two_transposed(tangents.scores, own_rows(storage.query),
                                  storage.tangents.key[at.stage], own_rows(storage.tangents.query),
                                  storage.key[at.stage]);
    }
    // The next matmul cannot start before this one ends, so a little work is free here.
    const auto next = with_uniform_flags(storage.next_steps[at.stage].of_warp());
    Ending ending{};
    if (!kShape.eight_bits && first && tasks_begun > 0) finish_rows(task(tasks_begun - 1), ending);
    if constexpr (!kShape.values_first) start_output(kShape.eight_bits);
    turns.pass();

    if (first) {
      if (tasks_begun > 0) pooling.finish_task(task(tasks_begun - 1), softmax);
      pooling.begin_task(step.columns.starts[0]);
      if constexpr (!kShape.eight_bits) softmax.reset();
      if constexpr (kShape.tangents) tangents.begin_task();
      score_rows = epilogue.on_rows(score, task(tasks_begun++));
    }
    const auto evaluate = [&](const auto& functor, KeptBits<kShape.tile_keys>& bits) {
      bits.evaluate(functor, epilogue.on_rows(functor, task(tasks_begun - 1)), step.columns,
                    params.walk.schedule.keys);
    };
    if constexpr (kShape.selects()) {
      if (step.is(Step::kSomePicked | Step::kEvaluateMask)) {
        const Task& own = task(tasks_begun - 1);
        kept = step.by_query(mask.sight, own.batch, [&](int row) -> int {
          if (kShape.inverted) return gathered_query(step.picks[row]);
          return static_cast<u32>(own.first_query + epilogue.first_row + row_in_warp(row)) /
                 kShape.bundle_rows;
        });
      }
    } else if (step.is(Step::kEvaluateMask | (kShape.eight_bits ? Step::kStoredBits : 0))) {
      step.is(Step::kEvaluateMask) ? evaluate(mask, kept) : load_bits();
    }
    KeptBits<kShape.tile_keys> undropped;
    if constexpr (kShape.drops) evaluate(dropout, undropped);

    await_matmul<kShape.values_first ? 0 : kShape.twins()>(products);
    if constexpr (kShape.bias_bytes == 0 && !kShape.eight_bits) {
      storage.key_ring.release_for_warp(at);
    }
    if (!kReleasesQueryLate && (kShape.holds_whole_query() ? first : step.is(Step::kLastOfTask))) {
      release_query();
    }
    const auto modify = [&] {
      if constexpr (kShape.tangents) {
        tangents.scores.pin();
        tangents.modify(params.tangents, scores, score, score_rows, step.columns);
      } else {
        modify_scores(scores, score, score_rows, step.columns,
                      storage.bias.strip(at.stage, epilogue.first_row));
      }
      if constexpr (kShape.bias_bytes > 0) __syncwarp(), storage.key_ring.release_for_warp(at);
      if (step.is(Step::kStoredBits | Step::kEvaluateMask)) kept.apply(scores);
    };
    if constexpr (kShape.eight_bits) {
      bytes.weights.make_scores(scores, storage.scales[at], params.exponent_scale, step, modify);
    } else {
      modify();
    }
    pooling.note(scores, step.columns.starts[0]);
    scores.pin();  // Or the compiler would sink that work below the wait that it hides behind.
    if constexpr (!kShape.values_first) await_output(), storage.value_ring.release_for_warp(at);

    const auto drop = [&](int row, int slot) { return kShape.drops && !undropped.has(row, slot); };
    const bool exact_maximum = kShape.tangents || params.results.max_scores != nullptr;
    if constexpr (kShape.eight_bits) {
      const TileTerms terms = bytes.weights.weigh(scores, weights, storage.scales[at], step, drop);
      if constexpr (kShape.bias_bytes == 0) storage.key_ring.release_for_warp(at);
      has_tiles = storage.key_ring.is_filled(at.next()) &
                  (kShape.values_first || storage.value_ring.is_filled(at.next()));
      if constexpr (!kShape.values_first) bytes.output.add_to(out, softmax);
      bytes.output.follow(terms, out, softmax, params.exponent_scale, exact_maximum, first, [&] {
        if (tasks_begun > 1) end_task(task(tasks_begun - 2));
      });
    } else {
      if (kShape.selects() && step.is(Step::kNothingPicked)) {
        weights = {}, softmax.searched = false;
      } else {
        softmax.update(scores, weights, params.exponent_scale, exact_maximum, drop);
      }
      if constexpr (kShape.tangents) tangents.weigh(softmax, scores, params.exponent_scale, drop);
      if (first) {
        out.scale_rows(ending.normalisers);
        if (tasks_begun > 1) store_output(task(tasks_begun - 2), ending);
      } else if (softmax.searched) {
        out.scale_rows(softmax.rescale);
        if constexpr (kShape.tangents) tangents.rescale(softmax, out);
      }
    }
    accumulate = !first;
    step = next, at.advance();
    // Ahead of the next Q K^T, the compiler would sink its additions below that.
    if constexpr (kShape.values_first) start_output(), storage.value_ring.release_for_warp(at);
  }

  if constexpr (!kShape.values_first) start_output();
  if constexpr (kShape.eight_bits && !kShape.values_first) {
    await_output(), bytes.output.add_to(out, softmax);
  }
  pooling.finish_task(task(tasks_begun - 1), softmax);
  end_task(task(tasks_begun - 1));
  if constexpr (kShape.stages_output()) await_tma_stores();
}

}  // namespace foveate
