// The constants and arguments of the indexer's kernels.
#pragma once

#include "kernels/params/candidates.h"
#include "kernels/params/rows.h"
#include "kernels/params/walk.h"

namespace foveate {

// Orders scores as unsigned integers. NaN is highest, -0 equals 0, and no score gets 0.
FOVEATE_INLINE u32 rank_of(float score) {
  const u32 bits = bit_cast<u32>(score + 0.F);
  return score != score ? ~0U : bits ^ (static_cast<u32>(static_cast<int>(bits) >> 31) | 1U << 31);
}

// In place of the score of a key whose page does not exist. Arithmetic never yields this NaN.
constexpr u32 kAbsent = ~0U;

// A block's score from those of its keys.
struct BlockPooling {
  bool sums;

  FOVEATE_INLINE float neutral() const { return sums ? 0 : bit_cast<float>(0xff800000U); }
  FOVEATE_INLINE float join(float a, float b) const {
    return sums || a != a || b != b ? a + b : greater(a, b);
  }
};

// Each query has a list for each group of heads.
struct ListPlace {
  int batch, group, query;
};

// A launch's share of the score matrix: some tiles of lists, against all keys or blocks. A tile
// has consecutive queries, each with one of its groups or, if they are `together`, all of them.
struct ScoreRows {
  float* data;
  i64 stride;
  int queries, tile_queries, tiles_per_stream;
  u32 first_tile, tiles;
  int groups = 1, together = 1;

  FOVEATE_INLINE int tile_lists() const { return tile_queries * together; }
  FOVEATE_INLINE ListPlace first_of(u32 tile) const {
    const int number = static_cast<int>(first_tile + tile), stream = number / tiles_per_stream;
    const int streams = together == 1 ? groups : 1, batch = divided(stream, streams);
    return {batch, stream - batch * streams, number % tiles_per_stream * tile_queries};
  }
  // How many lists the tile has that starts here.
  FOVEATE_INLINE int lists_from(ListPlace first) const {
    return lesser(tile_queries, queries - first.query) * together;
  }
  FOVEATE_INLINE ListPlace after(ListPlace first, int within) const {
    const int later = divided(within, together);
    return {first.batch, first.group + within - later * together, first.query + later};
  }
  FOVEATE_INLINE float* row(u32 tile, int within) const {
    return data + (i64{tile} * tile_lists() + within) * stride;
  }
  FOVEATE_INLINE i64 number_of(ListPlace list) const {
    return (i64{list.batch} * groups + list.group) * queries + list.query;
  }
};

struct IndexerShape {
  int warpgroups;
  int heads;             // Of a list. A power of two: at most 16 by rows, and otherwise at least 8.
  int columns;           // In units of two bytes. A multiple of 16.
  WarpGrid warps{};      // With these, there is one warpgroup, and `columns` counts elements.
  bool by_rows = false;  // Heads are the matmul's rows, and keys its columns.
  bool rectifies = true, exponentiates = false;
  int spare_heads = 0;  // Padding that holds the next group's heads.
  // These three are only by rows.
  bool scaled = false;
  int block_size = 1;  // A power of two, at most a stage.
  bool sums_blocks = false;

  // A warpgroup holds this many heads, of one list or several.
  static constexpr int kGroupHeads = 128, kStageKeys = 128;

  constexpr int group_lists() const { return kGroupHeads / heads; }
  constexpr int threads() const {
    return warps.portable() ? warps.threads() : warpgroups * 128 + 32;
  }
  constexpr int blocks_per_sm() const { return warpgroups == 1 && columns <= 128 ? 2 : 1; }
  constexpr int bytes_with(int stages) const {
    constexpr int kBarriersAndScales = 3072;
    return kBarriersAndScales + tile_bytes(warpgroups * kGroupHeads + stages * kStageKeys, columns);
  }
  constexpr int stages() const {
    const int budget = shared_budget(blocks_per_sm());
    return lesser(5, (budget - bytes_with(0)) / tile_bytes(kStageKeys, columns));
  }
  constexpr int shared_bytes() const {
    if (!warps.portable()) return bytes_with(stages());
    return warps.resident_bytes(kGroupHeads, columns) + warps.padded_bytes(warps.rows(), columns);
  }
};

// An fp32 tensor whose last axis may have any stride.
template <int kRank>
struct StridedFloats {
  const float* data;
  i64 strides[kRank];
};

struct IndexerParams {
  TensorMap query, key;
  StridedRows query_rows, key_rows;  // For what is not copied by TMA.
  ScoreRows scores;
  Candidates candidates;
  Pages pages;
  StridedFloats<3> per_head;  // [batch][query][head]: weights, which may be null, or lse.
  StridedFloats<3> scales;    // [page][row][group]. May be null.
  float softmax_scale;
  int heads;       // Of a list.
  int key_groups;  // 1, or one for each group of heads.
  int piece_keys;  // That one copy brings. They never cross a page.
  u32 segments, segment_keys;
};

struct SelectParams {
  ScoreRows scores;
  Candidates candidates;
  Pages pages;
  bool as_slots;
  ListRule rule;
  int* chosen;  // [batch][group][query][width]
  Alarm alarm{};
};

// For blocks whose scores are not joined on chip.
struct PoolParams {
  static constexpr int kThreads = 128;
  ScoreRows keys, blocks;
  Candidates candidates;
  int block_size;
  BlockPooling pooling;
};

constexpr int kSelectThreads = 512, kSelectSharedBytes = 81 << 10;
constexpr int kShortSelectThreads = 128, kShortRow = 1024;

}  // namespace foveate
