// A costly mask, evaluated once for all heads and both passes.
#pragma once

#include "kernels/params/plan.h"

namespace foveate {

// A plan, and the bits of as many of its partial tiles as there is room for. Without words, it
// knows nothing.
struct MaskBits {
  static constexpr int kTile = 64;
  Plan plan;
  u32* used;
  u32* first_slots;  // For each word. Its partial tiles take consecutive slots.
  u64* tiles;        // [slot][key]: a bit for each query. Past the ends, the last ones repeat.
  u32 slots;

  struct Tile {
    bool known, kept;
    u64* keys;  // Null unless it is partial.

    FOVEATE_INLINE u64 queries_of(u32 key) const {
      return keys != nullptr ? keys[key % kTile] : (kept ? ~u64{0} : 0);
    }
  };

  FOVEATE_INLINE bool given() const { return plan.words != nullptr; }

  FOVEATE_INLINE Tile tile_at(int batch, int head, u32 query, u32 key) const {
    const Tiling& tiling = plan.tiling;
    const i64 index = (tiling.first_row(batch, head) + query / kTile) * tiling.words_per_row() +
                      key / kTile / kTilesPerWord;
    const TileWord word = plan.words[index];
    const u32 bit = 1U << key / kTile % kTilesPerWord, partial = word.kept & ~word.full;
    if ((partial & bit) == 0) return {true, (word.kept & bit) != 0, nullptr};
    const u32 slot = first_slots[index] + count_bits(partial & (bit - 1));
    return {slot < slots, true, slot < slots ? tiles + u64{slot} * kTile : nullptr};
  }
};

}  // namespace foveate
