// What the warps share where a task is one query.
#pragma once

#include "kernels/gather/step_queue.cuh"

namespace foveate {

struct UsedSlots {
  u32 words[kStepSlots / 32];

  FOVEATE_INLINE bool all() const { return (words[0] & words[1]) == ~0U; }
  // For one of a thread's columns, where the columns are slots.
  FOVEATE_INLINE bool has(int slot) const {
    return (words[slot / 8] >> column_in_tile(0) & 1U << (slot % 8 / 2 * 8 + slot % 2)) != 0;
  }
};

template <GatherShape kShape>
struct GatherStep {
  const u8* rows[kStepSlots];
  int keys[kShape.job == GatherJob::kAttend ? 1 : kStepSlots];  // -1 in an unused slot.
  int scales_offsets[kShape.has_v4_rows() ? kStepSlots : 1];
  UsedSlots used;
  GatherTask task;
  int first_slot, flags;
};

template <class Element, GatherShape kShape>
struct GatherStorage : StepQueue<GatherStep<kShape>, kShape.has_d_out() ? 3 : 4, kShape.stages()> {
  static constexpr bool kDifferentiates = kShape.job == GatherJob::kDifferentiate;
  // Then a loader goes on without a wait, and the readers issue the proxy fence. That pays where
  // the gather is the bound.
  static constexpr bool kCopiesArrive = kShape.narrow_heads > 0;
  using Tile = SharedTile<Element, kWarpgroupRows, kShape.padded_columns()>;
  using OutputTile = SharedTile<Element, kTaskHeads, kShape.value_columns>;
  using Square = SharedTile<Element, kShape.query_rows(), kStepSlots>;

  float2 factors[kGroupWarps][kWarpSize / kQuad];  // For the rows of the second warpgroup.
  // Each head's maxima or sums, where the heads are columns.
  alignas(16) float of_warps[greater(kShape.narrow_heads, 1)][kGroupWarps];
  Ring<kShape.stages()> key_ring;
  Ring<1> query_ring, handover[kGroupWarps];

  [[no_unique_address]] Maybe<kDifferentiates, Square> d_scores;
  [[no_unique_address]] Maybe<kShape.square_tiles() >= 1, Square> weights;
  [[no_unique_address]] Maybe<kShape.has_d_out(), OutputTile> d_out;
  SharedTile<Element, kShape.query_rows(), kShape.padded_columns()> query;
  Tile keys[kShape.stages()];

  // All threads call this.
  FOVEATE_INLINE void init(const GatherSchedule& schedule) {
    if (threadIdx.x == 0) {
      constexpr int kConsumers = kShape.warpgroups() * kGroupWarps;
      this->queue.init(kLoaders + kConsumers);
      constexpr int kWriters = kLoaders + (kShape.expands() ? kGroupWarps : 0);
      key_ring.init(kConsumers, kCopiesArrive ? kWriters * kWarpSize : kWriters);
      query_ring.init(kDifferentiates ? kConsumers : kGroupWarps);
      for (Ring<1>& ring : handover) ring.init(1);
    }
    if (schedule.heads_in_tile() < kShape.query_rows()) {  // No copy will fill the other rows.
      query.clear();
      if constexpr (kShape.has_d_out()) d_out.clear();
    }
    fence_async_proxy();
    __syncthreads();
  }
};

}  // namespace foveate
