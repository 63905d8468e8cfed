// What the forward kernel's warps share. The scheduler turns tasks into steps, the loader brings
// each step's tiles, and the consumers compute.
#pragma once

#include "kernels/tile/ring.cuh"
#include "kernels/tile/shared_tile.cuh"

namespace foveate {

// One tile of queries against its keys, or against one split's share of them.
struct alignas(16) Task {
  int batch, first_head, first_query, split;
};

// One tile of keys.
struct alignas(8) Step {
  // A partial tile has either stored bits or a mask to evaluate.
  enum Flag { kFirstOfTask = 1, kLastOfTask = 2, kStoredBits = 4, kEvaluateMask = 8, kStop = 16 };
  static constexpr int kFlagBits = 5;  // Above them lies the slot of the stored bits.
  int first_key, flags;

  FOVEATE_INLINE bool is(int any_of) const { return (flags & any_of) != 0; }
  FOVEATE_INLINE int slot() const { return flags >> kFlagBits; }
  FOVEATE_INLINE Step for_warp() const { return {first_key, uniform(flags)}; }
};

constexpr int kQueueLength = 4;
// Consumers finish one task after starting the next, while the loader may be two further on.
constexpr int kTaskSlots = 4;

template <class Element, ForwardShape kShape>
struct ForwardStorage {
  using QueryTile = SharedTile<Element, kShape.tile_queries(), kShape.head_size>;
  using OutputTile = SharedTile<Element, kShape.tile_queries(), kShape.value_size>;
  struct NoTile {};

  QueryTile query[kShape.query_stages()];
  // A stage holds a step's keys and the values of the step before: they are used together.
  SharedTile<Element, kShape.tile_keys, kShape.head_size> key[kShape.stages];
  SharedTile<Element, kShape.tile_keys, kShape.value_size> value[kShape.stages];
  Choose<kShape.stages_output(), OutputTile, NoTile> out;

  Task queued_tasks[kQueueLength];
  Step queued_steps[kQueueLength];
  Task tasks[kTaskSlots];  // Published with the query.
  // Published with the keys, one step early, so that no consumer waits to learn what comes next.
  Step first_step, next_steps[kShape.stages];

  Ring<kQueueLength> queue_ring;
  Ring<kShape.query_stages()> query_ring;
  Ring<kShape.stages> key_ring, value_ring;

  // All threads call this.
  FOVEATE_INLINE void init() {
    if (threadIdx.x == 0) {
      constexpr int kConsumerWarps = kShape.tile_queries() / kWarpRows;
      queue_ring.init(1);
      query_ring.init(kConsumerWarps);
      key_ring.init(kConsumerWarps);
      value_ring.init(kConsumerWarps);
    }
    if constexpr (kShape.packs_and_splits()) {
      // Rows that no head fills would otherwise sway when a warp rescales, and so its rounding.
      for (u32 i = threadIdx.x; i < sizeof query / sizeof(int4); i += kShape.threads()) {
        reinterpret_cast<int4*>(query)[i] = {};
      }
    }
    fence_async_proxy();
    __syncthreads();
  }
};

}  // namespace foveate
