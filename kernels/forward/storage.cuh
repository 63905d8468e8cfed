// What the forward kernel's warps share. The scheduler turns tasks into steps, the loader brings
// each step's tiles, and the consumers compute.
#pragma once

#include "kernels/forward/byte_output.cuh"
#include "kernels/forward/widening.cuh"
#include "kernels/params/forward.h"
#include "kernels/selected/picks.cuh"
#include "kernels/tile/bias_tile.cuh"
#include "kernels/walk/scheduler.cuh"

namespace foveate {

// Consumers finish one task after starting the next, while the loader may be two further on.
constexpr int kTaskSlots = 4;

template <class Element, ForwardShape kShape, class Score>
struct ForwardStorage {
  using KeyElement = Choose<kShape.eight_bits, Int8Pair, Element>;
  using QueryTile = SharedTile<KeyElement, kShape.tile_rows(), kShape.key_columns()>;
  using OutputTile = SharedTile<Element, kShape.tile_rows(), kShape.value_size>;
  using TileColumns = Columns<kShape.tile_keys, kShape.run_keys>;
  using QueuedStep = StepFor<TileColumns, kShape.tile_rows(), kShape.bundle_rows>;
  using KeyTile = SharedTile<KeyElement, kShape.tile_keys, kShape.key_columns()>;
  using ValueTile = Choose<kShape.eight_bits, TurnedTile<kShape.tile_keys, kShape.value_size>,
                           SharedTile<Element, kShape.tile_keys, kShape.value_size>>;
  using Weights = Choose<kShape.eight_bits, RegisterTile<E4M3Pair, kShape.tile_keys / 2>,
                         RegisterTile<Element, kShape.tile_keys>>;
  struct NoTile {};
  struct TangentTiles {
    QueryTile query[kShape.query_stages()];
    KeyTile key[kShape.stages];
    ValueTile value[kShape.stages];
  };
  struct NoTiles {};
  // They come with the keys, and are read after those are released. So each lap has its own.
  struct ScaleStages {
    GroupScales tiles[2][kShape.stages][kShape.tile_keys / kGroupKeys];
    FOVEATE_INLINE auto& operator[](Cursor<kShape.stages> at) { return tiles[at.lap][at.stage]; }
  };
  struct NoScales {};
  struct NoQuarters {};

  QueryTile query[kShape.query_stages()];
  // A stage holds a step's keys and the values of the step before: they are used together.
  KeyTile key[kShape.stages];
  ValueTile value[kShape.stages];
  // Each comes with its twin.
  [[no_unique_address]] Choose<kShape.tangents, TangentTiles, NoTiles> tangents;
  // It comes with the keys.
  [[no_unique_address]] BiasStages<Score, kShape.tile_rows(), kShape.tile_keys, kShape.bias_bytes,
                                   kShape.stages> bias;
  Choose<kShape.stages_output(), OutputTile, NoTile> out;
  [[no_unique_address]] Choose<kShape.eight_bits, ScaleStages, NoScales> scales;
  [[no_unique_address]] Choose<kShape.eight_bits, Quarters, NoQuarters> quarters;

  StepQueue<QueuedStep> queue;
  Task tasks[kTaskSlots];  // Published with the query.
  // Published with the keys, one step early, so that no consumer waits to learn what comes next.
  QueuedStep first_step, next_steps[kShape.stages];

  Ring<kShape.query_stages()> query_ring;
  Ring<kShape.stages, kShape.cluster> key_ring, value_ring;
  Widening<kShape> widening;

  // All threads call this.
  FOVEATE_INLINE void init() {
    if (threadIdx.x == 0) {
      constexpr int kConsumerWarps = kShape.tile_rows() / kWarpRows;
      queue.init();
      query_ring.init(kConsumerWarps);
      key_ring.init(kConsumerWarps, widening.kWriters);
      value_ring.init(kConsumerWarps, widening.kWriters);
      widening.init();
    }
    if constexpr (kShape.is_low() || kShape.selects()) {
      // Rows that no head fills would otherwise sway when a warp rescales, and so its rounding.
      for (QueryTile& tile : query) tile.clear();
    }
    if constexpr (kShape.eight_bits) quarters.init();
    fence_async_proxy();
    kShape.cluster > 1 ? sync_cluster() : __syncthreads();
  }
};

}  // namespace foveate
