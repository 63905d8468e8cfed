// Three warps bring a step's rows, four at a time with eight lanes to each.
#pragma once

#include "kernels/gather/storage.cuh"

namespace foveate {

template <class Element, GatherShape kShape>
struct GatherLoader {
  using Storage = GatherStorage<Element, kShape>;
  using Tile = typename Storage::Tile;

  const GatherParams& params;
  Storage& storage;
  int warp;

  FOVEATE_INLINE void run() const {
    Cursor<1> query_at;
    storage.for_each_step([&](const GatherStep& step, bool first, bool, auto at) {
      Barrier& loaded = kShape.quantized ? expand_rows(step, at) : copy_rows(step, at);
      if (first) {
        if (warp == kLoaders - 1 && elected())
          load_query(step.task, storage.query_ring.claim(query_at));
        query_at.advance();
      }
      await_copies();
      fence_async_proxy();
      __syncwarp();
      if (lane_index() == 0) loaded.arrive();
    });
  }

 private:
  static constexpr int kLanesPerKey = 8, kKeysPerTurn = kWarpSize / kLanesPerKey;
  static constexpr int kTurns = ceil_div(kStepSlots / kKeysPerTurn, kLoaders);

  FOVEATE_INLINE bool has_turn(int turn) const {
    return turn < kTurns - 1 || (turn * kLoaders + warp) * kKeysPerTurn < kStepSlots;
  }
  FOVEATE_INLINE int slot_in(int turn) const {
    return (turn * kLoaders + warp) * kKeysPerTurn + lane_index() / kLanesPerKey;
  }
  FOVEATE_INLINE static int part() { return threadIdx.x % kLanesPerKey; }
  FOVEATE_INLINE const u8* row_of(const GatherStep& step, int key) const {
    return params.keys.first(step.task.batch, step.task.group) + params.keys.offset(max(key, 0));
  }

  FOVEATE_INLINE void load_query(const GatherTask& task, Barrier& loaded) const {
    const int heads = params.schedule.heads_in_tile();
    if constexpr (Storage::kDifferentiates) {
      storage.d_out.join_load(params.d_out, task.coordinates(), loaded, heads);
    }
    storage.query.load(params.query, task.coordinates(), loaded, heads);
  }

  FOVEATE_INLINE Barrier& copy_rows(const GatherStep& step, Cursor<kShape.stages()> at) const {
    int keys[kTurns];
    const u8* rows[kTurns];
    FOVEATE_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
      keys[turn] = has_turn(turn) ? step.keys[slot_in(turn)] : -1;
      rows[turn] = as_base(row_of(step, keys[turn]) + part() * 16);
    }
    Barrier& loaded = storage.key_ring.claim(at);
    FOVEATE_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
      if (!has_turn(turn)) break;
      const u32 to = storage.keys[at.stage].chunk_address(slot_in(turn), part());
      FOVEATE_UNROLL for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        start_copy(to + slab * Tile::kSlabBytes, rows[turn] + slab * Tile::kRowBytes,
                   keys[turn] < 0 || slab * kSlabColumns + part() * 8 >= kShape.columns);
      }
    }
    return loaded;
  }

  // A lane's eighth of a quantized row.
  struct Packed {
    uint4 tiles[QuantizedRow::kTiles], scales, rotary;
  };

  FOVEATE_INLINE Packed fetch(const GatherStep& step, int turn) const {
    Packed packed{};
    if (const int key = step.keys[slot_in(turn)]; key >= 0) {
      const auto& row = *reinterpret_cast<const QuantizedRow*>(row_of(step, key));
      packed.scales = load_once(row.scales);
      FOVEATE_UNROLL for (int tile = 0; tile < row.kTiles; ++tile) {
        packed.tiles[tile] = load_once(row.latent + tile * row.kTileSize + part() * 16);
      }
      packed.rotary = load_once(row.rotary + part() * 8);
    }
    return packed;
  }

  FOVEATE_INLINE static u32 expand_pair(u32 two, float scale) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<u16>(two)));
    return pack_pair<Element>(half_of_pair<Half>(halves, 0) * scale,
                              half_of_pair<Half>(halves, 1) * scale);
  }

  FOVEATE_INLINE void expand(const Packed& packed, Tile& to, int slot) const {
    const u32 scales[] = {packed.scales.x, packed.scales.y, packed.scales.z, packed.scales.w};
    const int swapped = part() / 4;  // Or the lanes of the tile's two slabs would share banks.
    FOVEATE_UNROLL for (int half = 0; half < 2; ++half) {
      const u32 address = to.chunk_address(slot, 2 * part() + (half ^ swapped));
      FOVEATE_UNROLL for (int tile = 0; tile < QuantizedRow::kTiles; ++tile) {
        const uint4 from = packed.tiles[tile];
        const float scale = bit_cast<float>(scales[tile]);
        const u32 low = half != swapped ? from.z : from.x, high = half != swapped ? from.w : from.y;
        store_shared(address + 2 * tile * Tile::kSlabBytes,
                     {expand_pair(low, scale), expand_pair(low >> 16, scale),
                      expand_pair(high, scale), expand_pair(high >> 16, scale)});
      }
    }
    store_shared(to.chunk_address(slot, kLatentSize / 8 + part()), packed.rotary);
  }

  // Half the rows wait in registers for the stage to be free.
  FOVEATE_INLINE Barrier& expand_rows(const GatherStep& step, Cursor<kShape.stages()> at) const {
    constexpr int kAhead = kTurns / 2;
    Packed packed[kAhead];
    FOVEATE_UNROLL for (int turn = 0; turn < kAhead; ++turn) packed[turn] = fetch(step, turn);
    Barrier& loaded = storage.key_ring.claim(at);
    FOVEATE_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
      if (!has_turn(turn)) break;
      Packed& own = packed[turn % kAhead];
      expand(own, storage.keys[at.stage], slot_in(turn));
      if (turn < kAhead && has_turn(turn + kAhead)) own = fetch(step, turn + kAhead);
    }
    return loaded;
  }
};

}  // namespace foveate
