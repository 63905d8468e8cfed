// Expands rows in FP8 on their way through registers: four in each turn, with eight
// lanes to a row.
//
// One warp is too slow for more than four turns a step. So each warp of the second warpgroup takes
// one too, while it has to wait for the weights anyway.
#pragma once

#include "kernels/gather/storage.cuh"
#include "kernels/gather/v4_rows.cuh"

namespace foveate {

template <class Element, GatherShape kShape>
class Expander {
 public:
  using Storage = GatherStorage<Element, kShape>;

  FOVEATE_INLINE explicit Expander(Storage& storage) : storage_(storage) {}

  // Two turns' loads are always under way, also from one step into the next. Halfway through a
  // step it calls `meanwhile(step)`.
  template <class Meanwhile>
  FOVEATE_INLINE void run_loader(int warp, Meanwhile meanwhile) {
    const int slot = warp * kLoaderTurns * kRowsPerTurn + row_in_turn();
    const auto slot_in = [&](int turn) { return slot + turn * kRowsPerTurn; };
    const GatherStep<kShape>* step = await_step();
    Share packed[2] = {fetch(row_in(*step, slot_in(0))), fetch(row_in(*step, slot_in(1)))};
    while (!is_stop(*step)) {
      const auto own = queue_at_;
      Barrier& loaded = storage_.key_ring.claim(keys_at_);
      FOVEATE_UNROLL for (int turn = 0; turn < kLoaderTurns; ++turn) {
        if (turn == kLoaderTurns - 2) {
          meanwhile(*step);
          queue_at_.advance();
          step = await_step();
        }
        const ListedRow later = row_in(*step, slot_in((turn + 2) % kLoaderTurns));
        expand(packed[turn % 2], slot_in(turn));
        packed[turn % 2] = fetch(later);
      }
      finish(loaded);
      storage_.queue.release_for_warp(own);
    }
  }

  // A helping warp's turn of the next step, if there is one.
  FOVEATE_INLINE void help(int warp) {
    const int slot = (kLoaders * kLoaderTurns + warp) * kRowsPerTurn + row_in_turn();
    const GatherStep<kShape>& step = *await_step();
    const ListedRow row = row_in(step, slot);
    if (is_stop(step)) return;
    const Share packed = fetch(row);
    Barrier& loaded = storage_.key_ring.claim(keys_at_);
    expand(packed, slot);
    finish(loaded);
    queue_at_.advance();
  }

 private:
  using Tile = typename Storage::Tile;
  static constexpr int kRowsPerTurn = 4, kLoaderTurns = 4;
  static_assert((kLoaders * kLoaderTurns + kGroupWarps) * kRowsPerTurn == kStepSlots);

  // In this order, neighbours that write 32 bytes each still meet all the banks.
  FOVEATE_INLINE static int row_in_turn() {
    if (kShape.has_v4_rows()) return V4Share::row_in_turn();
    return lane_index() / 16 * 2 + lane_index() / 4 % 2;
  }
  FOVEATE_INLINE static int part() { return lane_index() / 8 % 2 * 4 + lane_index() % 4; }

  FOVEATE_INLINE const GatherStep<kShape>* await_step() {
    storage_.queue.await(queue_at_);
    return &storage_.steps[queue_at_.stage];
  }
  FOVEATE_INLINE static bool is_stop(const GatherStep<kShape>& step) {
    return (step.flags & Step::kStop) != 0;
  }

  // The readers issue the proxy fence. Here it would wait for the loads that are under way.
  FOVEATE_INLINE void finish(Barrier& loaded) {
    __syncwarp();
    if (lane_index() == 0) loaded.arrive();
    keys_at_.advance();
  }

  // A lane's eighth of a row.
  struct Packed {
    uint4 tiles[QuantizedRow::kTiles], scales, rotary;
  };

  using Share = Choose<kShape.has_v4_rows(), V4Share, Packed>;

  FOVEATE_INLINE static ListedRow row_in(const GatherStep<kShape>& step, int slot) {
    return {step.rows[slot], kShape.has_v4_rows() ? step.scales_offsets[slot] : 0};
  }
  FOVEATE_INLINE static Share fetch(ListedRow row) {
    if constexpr (kShape.has_v4_rows()) {
      return V4Share::fetch(row.data, row.scales_offset);
    } else {
      return fetch(row.data);
    }
  }

  FOVEATE_INLINE void expand(const V4Share& share, int slot) const {
    const u32 to = storage_.keys[keys_at_.stage].chunk_address(slot, share.part());
    share.expand([&](int slab, uint4 chunk) { store_shared(to + slab * Tile::kSlabBytes, chunk); });
  }

  FOVEATE_INLINE static Packed fetch(const u8* row) {
    Packed packed;
    packed.scales = load_once(reinterpret_cast<const QuantizedRow*>(row)->scales);
    const auto& shifted = *reinterpret_cast<const QuantizedRow*>(as_base(row + part() * 16));
    FOVEATE_UNROLL for (int tile = 0; tile < QuantizedRow::kTiles; ++tile) {
      packed.tiles[tile] = load_once(shifted.latent + tile * QuantizedRow::kTileSize);
    }
    packed.rotary = load_once(shifted.rotary);
    return packed;
  }

  // Through fp32, so that any scale gives the correctly rounded product.
  FOVEATE_INLINE static uint2 expand_four(u32 four, float scale) {
    u32 halves[2];
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
        : "=r"(halves[0]), "=r"(halves[1])
        : "r"(four));
    const auto scaled = [&](u32 two) {
      return pack_pair<Element>(half_of_pair<Half>(two, 0) * scale,
                                half_of_pair<Half>(two, 1) * scale);
    };
    return {scaled(halves[0]), scaled(halves[1])};
  }

  FOVEATE_INLINE void expand(const Packed& packed, int slot) const {
    const Tile& to = storage_.keys[keys_at_.stage];
    const u32 scales[] = {packed.scales.x, packed.scales.y, packed.scales.z, packed.scales.w};
    const u32 address = to.chunk_address(slot, 2 * part());
    FOVEATE_UNROLL for (int tile = 0; tile < QuantizedRow::kTiles; ++tile) {
      const auto write = [&](u32 at, u32 first, u32 second) {
        const float scale = bit_cast<float>(scales[tile]);
        const uint2 low = expand_four(first, scale), high = expand_four(second, scale);
        store_shared(at + 2 * tile * Tile::kSlabBytes, {low.x, low.y, high.x, high.y});
      };
      write(address, packed.tiles[tile].x, packed.tiles[tile].y);
      write(address ^ 16, packed.tiles[tile].z, packed.tiles[tile].w);
    }
    store_shared(to.chunk_address(slot, kLatentSize / 8 + part()), packed.rotary);
  }

  Storage& storage_;
  Cursor<Storage::kQueuedSteps> queue_at_;
  Cursor<kShape.stages()> keys_at_;
};

}  // namespace foveate
