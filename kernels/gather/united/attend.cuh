// Attention of several queries on the union of their keys. The two warpgroups share nothing but
// those, so one's softmax falls into the other's matmuls.
#pragma once

#include "kernels/gather/output.cuh"
#include "kernels/gather/united/storage.cuh"

namespace foveate {

template <class Element, GatherShape kShape>
FOVEATE_INLINE void attend_united(const GatherParams& params,
                                  UnitedStorage<Element, kShape>& storage, int group) {
  const UnitedRows rows(params.schedule, group);
  Accumulator<round_up(kShape.value_columns, 16)> out;
  out.clear();
  OnlineSoftmax softmax{};
  Cursor<1> query_at;
  storage.for_each_step([&](const UnitedStep& step, bool first, bool last, auto& at) {
    if (first) storage.query_ring.await(query_at), softmax.reset();
    const auto [keys, values] = storage.stages_from(at);
    Accumulator<kStepSlots> scores;
    start_matmul<Element, round_up(kShape.columns, 16), false>(
        scores, storage.query.by_columns(rows.first_of_group()),
        storage.await_tile(keys).by_columns(), false);
    const KeptPairs kept = rows.kept_in(step);
    await_matmul<0>(scores);
    if constexpr (kShape.own_values) storage.tile_ring.release_for_warp(keys);
    if (last) storage.query_ring.release_for_warp(query_at), query_at.advance();

    if (params.scale <= 0) scores.scale_rows({params.scale, params.scale});
    scores.for_each([&](float& score, int row, int slot) {
      score = kept.has(row, slot) ? score : -infinity();
    });
    RegisterTile<Element, kStepSlots> weights;
    softmax.update(scores, weights, params.results.score_factor * kLog2E, false,
                   [](int, int) { return false; });
    if (softmax.searched && !first) out.scale_rows(softmax.rescale);
    start_matmul<Element, kStepSlots, true>(out, weights, storage.await_tile(values).by_rows(),
                                            !first);
    await_matmul<0>(out);
    storage.tile_ring.release_for_warp(values);
    if (!last) return;

    const GatherTask task = step.task;
    float factors[kThreadRows];
    finish_task(params, softmax, rows.place(task, row_to_finish()), task.split, factors);
    store_output<Element, kShape.value_columns>(
        params, out, factors, [&](int row) { return rows.place(task, row); }, task.split);
  });
}

}  // namespace foveate
