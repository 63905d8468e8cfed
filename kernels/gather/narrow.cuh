// Attention of a few heads on gathered keys. A matmul has 64 rows but any number of columns, so
// here the heads are its columns: the scores are K Q^T, and the output is V^T P^T. One warpgroup
// does it.
#pragma once

#include "kernels/gather/storage.cuh"
#include "kernels/tile/results.cuh"

namespace foveate {

template <class Element, GatherShape kShape>
class NarrowAttender {
 public:
  FOVEATE_INLINE NarrowAttender(const GatherParams& params, GatherStorage<Element, kShape>& storage)
      : params_(params), storage_(storage) {}

  FOVEATE_INLINE void run() {
    Cursor<1> query_at;
    storage_.for_each_step([&](const GatherStep<kShape>& step, bool first, bool last, auto at) {
      if (first) {
        storage_.query_ring.await(query_at);
        FOVEATE_UNROLL for (int own = 0; own < kOwnHeads; ++own) maximum_[own] = kLowestFloat,
                                                                 sum_[own] = 0;
      }
      storage_.key_ring.await(at);
      fence_async_proxy();
      const auto& keys = storage_.keys[at.stage];
      Tile scores;
      start_times_transposed(scores, keys.by_columns(), storage_.query);
      const u32 used = step.used.words[row_in_group(0) / 32] >> row_in_group(0) % 32;
      meet();  // All have read the last weights.
      await_matmul<0>(scores);
      if (last) storage_.query_ring.release_for_warp(query_at), query_at.advance();
      make_weights(scores, used);
      FOVEATE_UNROLL for (Tile& part : out_) part.pin();
      FOVEATE_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        start_matmul<Element, kStepSlots, false, true>(out_[slab], keys.by_rows(slab),
                                                       storage_.weights.by_columns(), !first);
      }
      FOVEATE_UNROLL for (Tile& part : out_) await_matmul<0>(part);
      storage_.key_ring.release_for_warp(at);
      if (last) finish(step.task);
    });
  }

 private:
  using Tile = Accumulator<kShape.narrow_heads>;
  static constexpr int kOwnHeads = Tile::kSlots, kSlabs = kShape.value_columns / kSlabColumns;

  FOVEATE_INLINE static void meet() { named_barrier_wait<128>(1); }

  // Over all threads that have the same head. The warps must meet before the next call.
  template <class Combine>
  FOVEATE_INLINE void reduce(float (&values)[kOwnHeads], Combine combine) {
    FOVEATE_UNROLL for (int own = 0; own < kOwnHeads; ++own) {
      FOVEATE_UNROLL for (int distance = kQuad; distance < kWarpSize; distance *= 2) {
        values[own] = combine(values[own], __shfl_xor_sync(kAllLanes, values[own], distance));
      }
    }
    FOVEATE_UNROLL for (int own = 0; own < kOwnHeads; ++own) {
      if (lane_index() < kQuad)
        storage_.of_warps[column_in_tile(own)][row_in_group(0) / kWarpRows] = values[own];
    }
    meet();
    FOVEATE_UNROLL for (int own = 0; own < kOwnHeads; ++own) {
      const float4 all = *reinterpret_cast<const float4*>(storage_.of_warps[column_in_tile(own)]);
      values[own] = combine(combine(all.x, all.y), combine(all.z, all.w));
    }
  }

  // Any maximum will do that keeps the weights in range, so the warps agree on a new one only if
  // one of them asks. The lowest bit of `used` is for the thread's first row.
  FOVEATE_INLINE void make_weights(Tile& scores, u32 used) {
    scores.for_each([&](float& score, int row, int) {
      if (params_.scale <= 0) score *= params_.scale;
      if ((used >> 8 * row & 1) == 0) score = -infinity();
    });
    float added[kOwnHeads];
    const bool in_range = weigh(scores, added);
    if (named_barrier_any<128>(2, !in_range || params_.results.max_scores != nullptr)) {
      raise_maximum(scores);
      weigh(scores, added);
      meet();
    }
    FOVEATE_UNROLL for (int own = 0; own < kOwnHeads; ++own) sum_[own] += added[own];
  }

  FOVEATE_INLINE float power_of(float difference) const {
    return approximate(op::Exp2{}, difference * (params_.results.score_factor * kLog2E));
  }

  // Writes the weights, and says whether they are in range. A head's first ones never are.
  FOVEATE_INLINE bool weigh(Tile& scores, float (&added)[kOwnHeads]) {
    Tile weights;
    weights.for_each([&](float& weight, int row, int own) {
      weight = power_of(scores.at(row, own) - maximum_[own]);
    });
    FOVEATE_UNROLL for (int step = 0; step < kShape.narrow_heads / 16; ++step) {
      u32 packed[4];
      weights.template pack<Element>(step, packed);
      storage_.weights.write_turned(row_in_group(0) - row_in_warp(0), step, packed);
    }
    fence_async_proxy();
    float all = 0;
    FOVEATE_UNROLL for (int own = 0; own < kOwnHeads; ++own) {
      all += added[own] = weights.at(0, own) + weights.at(1, own);
    }
    return OnlineSoftmax::in_range<Element>({all, 0});
  }

  FOVEATE_INLINE void raise_maximum(Tile& scores) {
    float top[kOwnHeads];
    FOVEATE_UNROLL for (int own = 0; own < kOwnHeads; ++own) {
      top[own] = fmaxf(maximum_[own], fmaxf(scores.at(0, own), scores.at(1, own)));
    }
    reduce(top, [](float a, float b) { return fmaxf(a, b); });
    FOVEATE_UNROLL for (int own = 0; own < kOwnHeads; ++own) {
      const float rescale = power_of(maximum_[own] - top[own]);
      maximum_[own] = top[own], sum_[own] *= rescale;
      FOVEATE_UNROLL for (Tile& part : out_) part.at(0, own) *= rescale, part.at(1, own) *= rescale;
    }
  }

  FOVEATE_INLINE void finish(const GatherTask task) {
    const Results& results = params_.results;
    const GatherSchedule& schedule = params_.schedule;
    reduce(sum_, [](float a, float b) { return a + b; });
    FOVEATE_UNROLL for (int own = 0; own < kOwnHeads; ++own) {
      const TaskRow row(task, column_in_tile(own));
      if (!row.real) continue;
      const bool writes = row_in_group(0) == 0;
      const i64 part = row.number(schedule) * schedule.splits + task.split;
      if (schedule.splits > 1) {
        if (writes)
          reinterpret_cast<float2*>(results.split_statistics)[part] = {maximum_[own], sum_[own]};
        store_head(results.split_out + part * kShape.value_columns, own, 1);
        continue;
      }
      const float factor = finish_row(results, {row.statistic(schedule), row.head}, maximum_[own],
                                      sum_[own], writes);
      if (results.out.data == nullptr) continue;
      store_head(static_cast<Element*>(results.out.data) + part * kShape.value_columns, own,
                 factor);
    }
  }

  template <class Stored>
  FOVEATE_INLINE void store_head(Stored* to, int own, float factor) {
    to = as_base(to + row_in_group(0));
    FOVEATE_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        to[slab * kSlabColumns + 8 * row] = encode<Stored>(out_[slab].at(row, own) * factor);
      }
    }
  }

  const GatherParams& params_;
  GatherStorage<Element, kShape>& storage_;
  float maximum_[kOwnHeads] = {}, sum_[kOwnHeads] = {};  // The sums are of this thread's slots.
  Tile out_[kSlabs] = {};
};

}  // namespace foveate
