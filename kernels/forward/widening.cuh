// An e4m3 cache on Hopper. TMA brings a tile's bytes to the last slabs of its stage, and the two
// spare warps of the producer widen each row where it lies. Consumers see the usual tiles.
#pragma once

#include "kernels/params/forward.h"
#include "kernels/tile/e4m3.cuh"
#include "kernels/tile/ring.cuh"
#include "kernels/tile/shared_tile.cuh"
#include "kernels/walk/steps.cuh"

namespace foveate {

constexpr int kWideners = 2;

// Where TMA puts what is to fill the tile.
template <bool kOfE4M3, class Element, int kRows, int kColumns>
FOVEATE_INLINE auto& landing_in(SharedTile<Element, kRows, kColumns>& tile) {
  if constexpr (kOfE4M3) {
    using Packed = SharedTile<E4M3Pair, kRows, round_up(kColumns / 2, 16)>;
    return *reinterpret_cast<Packed*>(tile.slabs[tile.kSlabs - Packed::kSlabs]);
  } else {
    return tile;
  }
}

// A warp's share of the rows. Each packed slab makes two, and neither lies past it.
template <class Element, int kRows, int kColumns>
FOVEATE_INLINE void widen_in_place(SharedTile<Element, kRows, kColumns>& tile, int warp) {
  using Tile = SharedTile<Element, kRows, kColumns>;
  const auto& packed = landing_in<true>(tile);
  FOVEATE_UNROLL for (int slab = 0; slab < Tile::kSlabs; slab += 2) {
    const int lanes_to_row = slab + 1 < Tile::kSlabs ? 16 : 8;
    const int rows_in_turn = kWideners * kWarpSize / lanes_to_row;
    const int row = (warp * kWarpSize + lane_index()) / lanes_to_row;
    const int part = lane_index() % lanes_to_row;
    const u32 from = packed.chunk_address(row, slab * 4 + part / 2) + part % 2 * 8,
              to = tile.chunk_address(row, slab * 8 + part);
    constexpr int kRowsAtOnce = 16, kMostTurns = 4;
#pragma unroll 2
    for (int first = 0; first < kRows; first += kRowsAtOnce) {
      const auto moved = [&](u32 address, int turn) {
        const int down = turn * rows_in_turn;
        return (address ^ down % 8 * 16) + (first + down) * Tile::kRowBytes;
      };
      uint2 bytes[kMostTurns];
      FOVEATE_UNROLL for (int turn = 0; turn < kMostTurns; ++turn) {
        if (turn * rows_in_turn < kRowsAtOnce) bytes[turn] = load_shared_pair(moved(from, turn));
      }
      __syncwarp();
      FOVEATE_UNROLL for (int turn = 0; turn < kMostTurns; ++turn) {
        if (turn * rows_in_turn >= kRowsAtOnce) break;
        store_shared(moved(to, turn), widen_eight<Element>(bytes[turn].x, bytes[turn].y));
      }
    }
  }
}

// It stands between the loader and the rings of the keys and values.
template <ForwardShape kShape>
class Widening {
 public:
  static constexpr int kWriters = kShape.e4m3_keys ? kWideners : 1;  // Of those rings.
  using At = Cursor<kShape.stages>;

  FOVEATE_INLINE void init() {
    for (int stage = 0; kShape.e4m3_keys && stage < kShape.stages; ++stage) {
      landed_[0][stage].init(1), landed_[1][stage].init(1);
    }
  }

  // For the loader, in the place of the ring's own `claim`.
  template <bool kOfValues>
  FOVEATE_INLINE Barrier& claim(auto& ring, At at) {
    Barrier& filled = ring.claim(at);
    return kShape.e4m3_keys ? landed_[kOfValues][at.stage] : filled;
  }

  // A stage has a step's keys and the values of the step before, so the last has values alone.
  FOVEATE_INLINE void run(auto& storage, int warp) {
    if constexpr (kShape.e4m3_keys) {
      bool has_keys = true;
      for (At at;; at.advance()) {
        const bool is_last = !has_keys;
        if (has_keys) {
          landed_[0][at.stage].wait(at.lap);
          has_keys = !storage.next_steps[at.stage].is(Step::kStop);
          pass_on(storage.key[at.stage], storage.key_ring.claim(at), warp);
        }
        landed_[1][at.stage].wait(at.lap);
        pass_on(storage.value[at.stage], storage.value_ring.claim(at), warp);
        if (is_last) return;
      }
    }
  }

 private:
  FOVEATE_INLINE static void pass_on(auto& tile, Barrier& filled, int warp) {
    widen_in_place(tile, warp);
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) filled.arrive();
  }

  Barrier landed_[2][kShape.e4m3_keys ? kShape.stages : 1];
};

}  // namespace foveate
