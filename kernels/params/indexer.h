// The lightning indexer's rules, and the constants and arguments of its kernels.
#pragma once

#include "kernels/params/pages.h"
#include "kernels/params/rows.h"
#include "kernels/params/selection.h"
#include "kernels/params/walk.h"

namespace foveate {

// Orders scores as unsigned integers. NaN is highest, -0 equals 0, and no score gets 0.
FOVEATE_INLINE u32 rank_of(float score) {
  const u32 bits = bit_cast<u32>(score + 0.F);
  return score != score ? ~0U : bits ^ (static_cast<u32>(static_cast<int>(bits) >> 31) | 1U << 31);
}

// In place of the score of a key whose page does not exist. Arithmetic never yields this NaN.
constexpr u32 kAbsent = ~0U;

struct KeySpan {
  int begin, end;
};

struct Candidates {
  PerQuery starts, ends;
  Horizon horizon;

  FOVEATE_INLINE KeySpan of(int batch, int query) const {
    const int end = ends.at(batch, query, horizon.end(batch, query));
    return {starts.at(batch, query, end), end};
  }

  // Takes the query's entries `first`, `first + step`, ...
  FOVEATE_INLINE void check_pages(const Pages& pages, int batch, int query, u32 first, u32 step,
                                  Alarm alarm) const {
    const KeySpan span = of(batch, query);
    if (pages.table == nullptr || span.begin >= span.end) return;
    for (u32 entry = span.begin / pages.size + first; entry <= (span.end - 1) / pages.size;
         entry += step) {
      pages.checked(batch, entry, alarm);
    }
  }
};

// A launch's share of the score matrix: some tiles of queries, against all keys.
struct ScoreRows {
  float* data;
  i64 stride;
  int queries, tile_queries, tiles_per_batch;
  u32 first_tile, tiles;

  FOVEATE_INLINE int batch_of(u32 tile) const {
    return static_cast<int>((first_tile + tile) / tiles_per_batch);
  }
  FOVEATE_INLINE int first_query_of(u32 tile) const {
    return static_cast<int>((first_tile + tile) % tiles_per_batch * tile_queries);
  }
  FOVEATE_INLINE float* row(u32 tile, int within) const {
    return data + (i64{tile} * tile_queries + within) * stride;
  }
};

struct IndexerShape {
  int warpgroups;
  int heads;         // A power of two from 8 up.
  int columns;       // In units of two bytes. A multiple of 16.
  WarpGrid warps{};  // With these, there is one warpgroup, and `columns` counts elements.

  // A warpgroup holds this many heads, of one query or several.
  static constexpr int kGroupHeads = 128, kStageKeys = 128;

  constexpr int group_queries() const { return kGroupHeads / heads; }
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
  StridedRows query_rows, key_rows;  // The portable path has these in their place.
  ScoreRows scores;
  Candidates candidates;
  Pages pages;
  StridedFloats<3> weights;  // [batch][query][head]
  StridedFloats<2> scales;   // [page][row]. May be null.
  int heads;
  int piece_keys;  // That one copy brings. They never cross a page.
  u32 segments, segment_keys;
};

struct SelectParams {
  ScoreRows scores;
  Candidates candidates;
  Pages pages;
  bool as_slots;
  int k;
  int* chosen;  // [batch][query][k]
  Alarm alarm{};
};
constexpr int kSelectThreads = 512, kSelectSharedBytes = 81 << 10;
constexpr int kShortSelectThreads = 128, kShortRow = 1024;

}  // namespace foveate
