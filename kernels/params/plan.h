// The plan's layout, and the arguments of the kernels that convert plans.
#pragma once

#include "kernels/params/alarm.h"

namespace foveate {

// The classes of 32 tiles in a row. A tile is empty unless `kept`, and partial unless `full`.
struct alignas(8) TileWord {
  u32 kept, full;
};
constexpr int kTilesPerWord = 32;

// The queries of a tile that the planner has cut out, so that documents start with a tile. It cuts
// each stretch of the usual tiles by itself, and what it leaves unused has no queries.
struct alignas(8) CutTile {
  static constexpr int kTilesInStretch = 32, kInStretch = 44, kMostQueries = 192;
  int first, count;
};

// Which queries the rows of the tiles are. They are consecutive, unless the queries form a grid.
// Then a tile is a patch, one strip from each of several lines, whose windows overlap far more.
struct RowOrder {
  static constexpr int kStrip = 16;
  int tile_rows;
  int line;  // A multiple of kStrip that divides the number of queries, or 0.
  bool is_cut = false;

  constexpr int strips() const { return tile_rows / kStrip; }
  constexpr int run_rows() const { return line == 0 ? tile_rows : kStrip; }
  constexpr int count_tiles(int queries) const {
    if (line > 0) return ceil_div(queries / line, strips()) * (line / kStrip);
    const int tiles = ceil_div(queries, tile_rows);
    return is_cut ? ceil_div(tiles * CutTile::kInStretch, CutTile::kTilesInStretch) : tiles;
  }
  // Rows are numbered through all tiles.
  FOVEATE_INLINE constexpr u32 query_of(u32 row) const {
    if (line == 0) return row;
    const u32 tile = row / tile_rows, across = line / kStrip;
    return tile / across * strips() * line + tile % across * kStrip +
           within_patch(row % tile_rows, line);
  }
  // How far a row's query is from its patch's first.
  FOVEATE_INLINE static constexpr u32 within_patch(u32 row, int line) {
    return row / kStrip * line + row % kStrip;
  }
};

// Those of one tile.
struct TileQueries {
  int first, count, line;

  FOVEATE_INLINE int at(u32 row) const {
    return static_cast<int>(first + (line == 0 ? row : RowOrder::within_patch(row, line)));
  }
};

// How a mask is cut into tiles. A slice is one (batch, head); an axis of size 1 is shared.
struct Tiling {
  int batches, heads;
  int queries, keys;
  int tile_queries, tile_keys;
  int query_tiles, key_tiles;
  int line = 0, is_cut = 0;  // See RowOrder.

  FOVEATE_INLINE int words_per_row() const { return ceil_div(key_tiles, kTilesPerWord); }
  FOVEATE_INLINE i64 slices() const { return i64{batches} * heads; }
  FOVEATE_INLINE i64 rows() const { return slices() * query_tiles; }
  FOVEATE_INLINE i64 slice(int batch, int head) const {
    return i64{batches > 1 ? batch : 0} * heads + (heads > 1 ? head : 0);
  }
  FOVEATE_INLINE i64 first_row(int batch, int head) const {
    return slice(batch, head) * query_tiles;
  }
  FOVEATE_INLINE int stretches() const {
    return is_cut != 0 ? ceil_div(query_tiles, CutTile::kInStretch) : 0;
  }
  // These two are for tiles that are not cut.
  FOVEATE_INLINE int query_of(u32 query_tile, u32 row) const {
    return static_cast<int>(RowOrder{tile_queries, line}.query_of(query_tile * tile_queries + row));
  }
  // The rows that are past the end come last.
  FOVEATE_INLINE int queries_in(int query_tile) const {
    const int left = queries - query_of(query_tile, 0);
    return lesser(tile_queries, line == 0 ? left : ceil_div(left, line) * RowOrder::kStrip);
  }
  FOVEATE_INLINE int keys_in(int key_tile) const {
    return lesser(tile_keys, keys - key_tile * tile_keys);
  }
  // A bit for each of a word's tiles that exists.
  FOVEATE_INLINE u32 tiles_in(int word) const {
    return ~0U >> (kTilesPerWord - lesser(kTilesPerWord, key_tiles - word * kTilesPerWord));
  }
  FOVEATE_INLINE Tiling transposed() const {
    return {batches, heads, keys, queries, tile_keys, tile_queries, key_tiles, query_tiles};
  }
};

// The classes of a plan without words: a bit for each tile, row after row. Past kMostTiles, no
// tile is empty, and all or none are partial.
struct SmallPlan {
  static constexpr int kMostTiles = 64;
  u64 empty = 0, partial = 0;

  FOVEATE_INLINE TileWord from(u32 tile, u32 existing) const {
    const u32 first = tile % kMostTiles;
    return {existing & ~static_cast<u32>(empty >> first),
            ~static_cast<u32>(static_cast<i64>(partial) >> first)};
  }
};

struct Plan {
  Tiling tiling;
  TileWord* words = nullptr;  // [slice][query tile][word]
  int* order = nullptr;       // [slice][rank]: query tiles, most work first. Null if any will do.
  SmallPlan small{};          // If there are no words.
  int* kept_tiles = nullptr;  // [slice][query tile], beside the words.
  CutTile* cuts = nullptr;    // The same, if the tiles are cut.

  // Of a row, numbered through all slices.
  FOVEATE_INLINE TileQueries queries_of(u32 row) const {
    if (cuts != nullptr) return {cuts[row].first, cuts[row].count, 0};
    const int tile = static_cast<int>(row % tiling.query_tiles);
    return {tiling.query_of(tile, 0), tiling.queries_in(tile), tiling.line};
  }

  FOVEATE_INLINE int ranked(i64 first_row, int rank) const {
    return order == nullptr ? tiling.query_tiles - 1 - rank : order[first_row + rank];
  }

  // The classes for a tile that holds `head_count` heads.
  FOVEATE_INLINE TileWord word(int batch, int first_head, int head_count, int query_tile,
                               int index) const {
    if (words == nullptr) {
      return small.from(static_cast<u32>(query_tile) * tiling.key_tiles, tiling.tiles_in(index));
    }
    TileWord merged{0, ~0U};
    for (int head = 0; head < (tiling.heads > 1 ? head_count : 1); ++head) {
      const i64 row = tiling.first_row(batch, first_head + head) + query_tile;
      const TileWord one = words[row * tiling.words_per_row() + index];
      merged = {merged.kept | one.kept, merged.full & one.full};
    }
    return merged;
  }
};

// The masks of each row's last partial tiles, evaluated once for all the heads and batches that
// share them. A tile has four words for each query, in the order that the kernel's threads hold
// them.
struct StoredBits {
  static constexpr int kWordsPerQuery = 4, kMostKeys = 32 * kWordsPerQuery;
  u32* words = nullptr;  // [slice][query tile][slot][word]
  int tiles_per_row = 0;

  FOVEATE_INLINE u32* of_tile(int slot, int tile_queries) const {
    return words + slot * tile_queries * kWordsPerQuery;
  }
};

// Each entry of the table that stands for a block mask's lists.
enum BlockClass : u8 { kUnlisted, kListedPartial, kListedFull };

// An int32 or int64 tensor of up to four axes.
struct IndexTensor {
  const void* data;
  i64 strides[4];
  bool wide;

  FOVEATE_INLINE i64 at(i64 batch, i64 head, i64 row, i64 slot) const {
    const i64 offset =
        batch * strides[0] + head * strides[1] + row * strides[2] + slot * strides[3];
    return wide ? static_cast<const i64*>(data)[offset] : static_cast<const int*>(data)[offset];
  }
};

struct TabulateParams {
  struct List {
    IndexTensor counts, indices;
    i64 width;  // Negative if the list is absent.
  };
  Tiling tiling;
  List lists[2];  // Partial, then full.
  u8* table;      // [slice][query block][key block]
  Alarm alarm;

  // Enters a row's slots `first`, `first + step`, ... It skips those out of range.
  FOVEATE_INLINE void enter(int kind, i64 row, int first, int step) const {
    const List& list = lists[kind];
    if (list.width < 0) return;
    const i64 slice = row / tiling.query_tiles, within = row % tiling.query_tiles;
    const i64 batch = slice / tiling.heads, head = slice % tiling.heads;
    const i64 count = list.counts.at(batch, head, within, 0);
    if (count < 0 || count > list.width) alarm.raise(Fault::kBlockCount, within, 0, count);
    for (i64 slot = first; slot < lesser(count, list.width); slot += step) {
      const i64 block = list.indices.at(batch, head, within, slot);
      if (block >= 0 && block < tiling.key_tiles) {
        table[row * tiling.key_tiles + block] = kind == 0 ? kListedPartial : kListedFull;
      } else {
        alarm.raise(Fault::kBlockIndex, within, slot, block);
      }
    }
  }
};

struct TransposeParams {
  Plan plan;
  TileWord* transposed;
};

// One of a block mask's four lists. Its lines are the rows of a plan, transposed if `by_key`.
struct ListParams {
  Plan plan;
  int* counts;
  int* indices;  // Listed blocks in ascending order, then the others, as PyTorch leaves them.
  bool by_key, full, separate_full;

  // Which of a word's blocks the line lists.
  FOVEATE_INLINE u32 listed(i64 line, int index) const {
    const Tiling& tiling = plan.tiling;
    const TileWord word = plan.words[line * tiling.words_per_row() + index];
    if (!separate_full) return word.kept;
    // To PyTorch, padding is masked.
    const int row = static_cast<int>(line % tiling.query_tiles), last = tiling.key_tiles - 1;
    u32 whole = tiling.queries_in(row) == tiling.tile_queries ? word.full : 0;
    if (index == last / kTilesPerWord && tiling.keys_in(last) < tiling.tile_keys) {
      whole &= ~(1U << last % kTilesPerWord);
    }
    return full ? whole : word.kept & ~whole;
  }
};

}  // namespace foveate
