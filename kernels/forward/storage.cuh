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
  enum Flag { kFirstOfTask = 1, kLastOfTask = 2, kPartial = 4, kStop = 8 };
  int first_key, flags;

  FOVEATE_INLINE bool is(Flag flag) const { return (flags & flag) != 0; }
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
  Task tasks[kTaskSlots];     // Published with the query.
  Step steps[kShape.stages];  // Published with the keys.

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
