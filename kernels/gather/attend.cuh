// Attention on gathered keys. Each warpgroup holds half of the output's columns. The first makes
// the weights, and each of its warps hands them to the warp of the second that has the same heads.
#pragma once

#include "kernels/gather/expander.cuh"
#include "kernels/gather/output.cuh"

namespace foveate {

template <class Element, GatherShape kShape>
class Attender {
 public:
  FOVEATE_INLINE Attender(const GatherParams& params, GatherStorage<Element, kShape>& storage,
                          int warp)
      : params_(params), storage_(storage), warp_(warp) {
    out_.clear();
  }

  FOVEATE_INLINE void lead() {
    OnlineSoftmax softmax{};
    Cursor<1> query_at;
    storage_.for_each_step([&](const GatherStep<kShape>& step, bool first, bool last, auto at) {
      if (first) storage_.query_ring.await(query_at), softmax.reset();
      const UsedSlots used = step.used;
      await_keys(at);
      Accumulator<kStepSlots> scores;
      start_times_transposed(scores, storage_.query.by_columns(), storage_.keys[at.stage]);
      await_matmul<0>(scores);
      if (last) storage_.query_ring.release_for_warp(query_at), query_at.advance();

      const Results& results = params_.results;
      if (params_.scale <= 0) scores.scale_rows({params_.scale, params_.scale});
      if (!used.all()) {
        scores.for_each(
            [&](float& score, int, int slot) { score = used.has(slot) ? score : -infinity(); });
      }
      Weights weights;
      softmax.update(scores, weights, results.score_factor * kLog2E, results.max_scores != nullptr,
                     [](int, int) { return false; });
      const bool rescales = softmax.searched && !first;
      hand_over(&weights, {rescales ? softmax.rescale[0] : 1, rescales ? softmax.rescale[1] : 1});
      if (rescales) out_.scale_rows(softmax.rescale);
      start_matmul<Element, kStepSlots, true>(out_, weights, storage_.keys[at.stage].by_rows(),
                                              !first);

      float factors[kThreadRows] = {};
      if (last) {
        finish_task(params_, softmax, {step.task, row_in_group(row_to_finish())}, step.task.split,
                    factors);
        hand_over(nullptr, factors);
      }
      await_matmul<0>(out_);
      storage_.key_ring.release_for_warp(at);
      if (last) store(step.task, 0, factors);
    });
  }

  FOVEATE_INLINE void follow() {
    Expander<Element, kShape> expander(storage_);
    if constexpr (kShape.expands()) {
#pragma unroll 1
      for (int stage = 0; stage < kShape.stages(); ++stage) expander.help(warp_);
    }
    storage_.for_each_step([&](const GatherStep<kShape>& step, bool first, bool last, auto at) {
      await_keys(at);
      Weights weights;
      float factors[kThreadRows];
      take_over(&weights, factors);
      if (__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1)) out_.scale_rows(factors);
      start_matmul<Element, kStepSlots, true>(
          out_, weights, storage_.keys[at.stage].by_rows(kColumns / kSlabColumns), !first);
      await_matmul<0>(out_);
      storage_.key_ring.release_for_warp(at);
      if (last) take_over(nullptr, factors);
      if constexpr (kShape.expands()) expander.help(warp_);
      if (last) store(step.task, kColumns, factors);
    });
  }

 private:
  static constexpr int kColumns = kShape.value_columns / 2;
  using Weights = RegisterTile<Element, kStepSlots>;

  FOVEATE_INLINE void await_keys(Cursor<kShape.stages()> at) {
    storage_.key_ring.await(at);
    if constexpr (kShape.expands()) fence_async_proxy();
  }

  FOVEATE_INLINE void hand_over(const Weights* weights, const float (&factors)[kThreadRows]) {
    Barrier& handed = storage_.handover[warp_].claim(handover_at_);
    if (weights != nullptr) storage_.weights.write_warp_rows(warp_ * kWarpRows, *weights);
    if (threadIdx.x % kQuad == 0) {
      storage_.factors[warp_][row_in_warp(0)] = {factors[0], factors[1]};
    }
    __syncwarp();
    if (lane_index() == 0) handed.arrive();
    handover_at_.advance();
  }

  FOVEATE_INLINE void take_over(Weights* weights, float (&factors)[kThreadRows]) {
    storage_.handover[warp_].await(handover_at_);
    const float2 two = storage_.factors[warp_][row_in_warp(0)];
    factors[0] = two.x, factors[1] = two.y;
    if (weights != nullptr) storage_.weights.read_warp_rows(warp_ * kWarpRows, *weights);
    __syncwarp();
    storage_.handover[warp_].release_for_warp(handover_at_);
    handover_at_.advance();
  }

  FOVEATE_INLINE void store(const GatherTask task, int first_column,
                            const float (&factors)[kThreadRows]) {
    store_output<Element, kShape.value_columns>(
        params_, out_, factors, [&](int row) { return TaskRow(task, row_in_group(row)); },
        task.split, first_column);
  }

  const GatherParams& params_;
  GatherStorage<Element, kShape>& storage_;
  int warp_;  // In its warpgroup.
  Cursor<1> handover_at_;
  Accumulator<kColumns> out_;
};

}  // namespace foveate
