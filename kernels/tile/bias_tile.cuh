// One tile of the tensor that a score reads by pairs, as in `bias[h, q, kv]`.
#pragma once

#include "kernels/tile/shared_tile.cuh"
#include "kernels/tile/user_functions.cuh"

namespace foveate {

template <class Score, int kRows, int kColumns>
class BiasTile {
  using Entry = typename Score::Entry;
  static constexpr bool kTurned = !Score::kAlongKeys;  // Its lines are then the tile's columns.
  static constexpr int kUnits = sizeof(Entry) / sizeof(u16);
  using Tile = SharedTile<u16, kTurned ? kColumns : kRows, (kTurned ? kRows : kColumns) * kUnits>;

 public:
  // Ahead of an arrival on `done`.
  FOVEATE_INLINE void join_load(const TensorMap& map, const Score& score, RowPosition first_row,
                                int first_column, Barrier& done) {
    const PairSlice slice = score.slice(first_row.batch, first_row.head);
    first_column &= ~7;  // TMA needs that. Only a step that keeps nothing starts elsewhere.
    done.expect(sizeof tile_);
    tile_.start_copies(map,
                       {kTurned ? first_column : first_row.query, static_cast<int>(slice.inner),
                        static_cast<int>(slice.outer)},
                       done, 0, (kTurned ? first_row.query : first_column) * kUnits);
  }

  // A warp's rows.
  struct Strip {
    const Tile& tile;
    int first_row;

    // Calls `visit(entry, row, slot)`.
    template <class Visit>
    FOVEATE_INLINE void for_each(Visit visit) const {
      FOVEATE_UNROLL for (int step = 0; step < kColumns / 16; ++step) {
        Accumulator<16> entries = read(step);
        entries.for_each(
            [&](float entry, int row, int slot) { visit(entry, row, 4 * step + slot); });
      }
    }

   private:
    FOVEATE_INLINE Accumulator<16> read(int step) const {
      Accumulator<16> entries;
      if constexpr (kUnits == 1) {
        RegisterTile<Entry, 16> packed;
        kTurned ? tile.read_turned(first_row, step, packed.steps[0])
                : tile.read_step(first_row, step, packed.steps[0]);
        entries.for_each([&](float& entry, int row, int slot) { entry = packed.at(row, slot); });
      } else {
        entries.for_each(
            [&](float& entry, int row, int slot) { entry = at(row, 4 * step + slot); });
      }
      return entries;
    }

    // The swizzle repeats every 8 lines and in every slab, so few addresses serve all.
    FOVEATE_INLINE float at(int row, int slot) const {
      const auto pointer = [&](int line, int entry) {
        return reinterpret_cast<const u8*>(&tile) + Tile::chunk_offset(line, entry / 4) +
               entry % 4 * sizeof(float);
      };
      if constexpr (kTurned) {
        return *reinterpret_cast<const float*>(
            pointer(column_in_tile(slot % 2), first_row + row_in_warp(row)) +
            slot / 2 * 8 * Tile::kRowBytes);
      } else {
        const float2 two = *reinterpret_cast<const float2*>(
            pointer(first_row + row_in_warp(0), column_in_tile(slot & 6)) +
            row * 8 * Tile::kRowBytes + slot / 8 * Tile::kSlabBytes);
        return slot % 2 == 0 ? two.x : two.y;
      }
    }
  };
  FOVEATE_INLINE Strip strip(int first_row) const { return {tile_, first_row}; }

 private:
  union {
    Tile tile_;
    u8 room_[bias_tile_bytes(kRows, kColumns, sizeof(Entry))];
  };
};

// With no entry bytes it is empty, and the function loads each entry itself.
template <class Score, int kRows, int kColumns, int kEntryBytes, int kStages>
struct BiasStages {
  BiasTile<Score, kRows, kColumns> tiles[kStages];

  FOVEATE_INLINE void join_load(u32 stage, auto&&... arguments) {
    tiles[stage].join_load(arguments...);
  }
  FOVEATE_INLINE auto strip(u32 stage, int first_row) const {
    return tiles[stage].strip(first_row);
  }
};
template <class Score, int kRows, int kColumns, int kStages>
struct BiasStages<Score, kRows, kColumns, 0, kStages> {
  FOVEATE_INLINE void join_load(u32, auto&&...) {}
  FOVEATE_INLINE NoBias strip(u32, int) const { return {}; }
};

}  // namespace foveate
