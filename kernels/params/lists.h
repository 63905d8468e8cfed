// How the main loops follow selected attention's sets, where those have large blocks.
//
// The heads of one query that share a set and their keys are a bundle, which takes a few rows of a
// tile. The loops see each group of such heads as one head, whose queries are its bundles' rows.
#pragma once

#include "kernels/params/results.h"
#include "kernels/params/selected.h"

namespace foveate {

// A thread's row is then of one query throughout its warp.
constexpr int kFewestBundleRows = 8;

struct Bundles {
  int rows;   // A power of two.
  int heads;  // The other rows are padding.

  FOVEATE_INLINE bool is_head(u32 row) const { return row % rows < static_cast<u32>(heads); }
  FOVEATE_INLINE Coordinates in_tensors(Coordinates at) const {
    const auto row = static_cast<u32>(at.row);
    return {static_cast<int>(row / rows), static_cast<int>(at.head * heads + row % rows), at.batch};
  }
};

// A query that meets a tile of keys.
struct alignas(8) Chooser {
  // Its window reaches into the tile, or its sight ends there.
  static constexpr u32 kCut = 1U << 31;
  int query;
  u32 strips;  // A bit for each 16 keys that its set has, and kCut.
};

// One tile of keys, and some of its choosers.
struct alignas(8) ChosenTile {
  int batch, group, tile;
  int chunk;  // Of the group's queries.
  u32 first, count;
};

// The sets turned inside out, for one launch.
struct Choosers {
  struct Counts {
    u32 tasks, drawn;
  };
  Chooser* entries;
  ChosenTile* tasks;  // Those of a chunk lie together, since they share its queries in the cache.
  Counts* counts;
};

// It stands in for a kernel's mask.
struct Lists {
  BlockSets sets;
  Sight sight;
  int groups, groups_per_set;
  Choosers choosers;
  const u32* needed;  // If given, the launch does nothing where this holds 0.

  FOVEATE_INLINE bool is_needed() const { return needed == nullptr || *needed != 0; }
};

// A group's queries are cut into chunks, which are numbered through all batches and groups. A
// launch of the main loop takes a round of consecutive chunks.
struct Chunks {
  int queries;  // In each. A multiple of kInversionThreads.
  int in_group, in_round;
  u32 count;

  FOVEATE_INLINE int rounds() const { return static_cast<int>(ceil_div<u32>(count, in_round)); }
  FOVEATE_INLINE u32 in_this(u32 round) const {
    return lesser<u32>(in_round, count - round * in_round);
  }
};
constexpr int kInversionThreads = 512, kInversionWarps = kInversionThreads / 32;

constexpr u32 kNoPlace = ~0U;

struct InversionParams {
  Lists lists;  // With the first round's choosers.
  Chunks chunks;
  int tile_keys, tiles;
  int tiles_per_query;  // At most.
  int grain;            // A tile's choosers start at a multiple of this.
  int most_per_task;    // A multiple of that.
  u32 entries_per_chunk, tasks_per_chunk;
  u32* counters;  // [chunk][warp][tile]
  // If given, [chunk][query][tiles_per_query]: its entries among its round's, and then kNoPlace.
  u32* places;

  FOVEATE_INLINE Choosers choosers_of(u32 round) const {
    const i64 first = i64{round} * chunks.in_round;
    const Choosers& all = lists.choosers;
    return {all.entries + first * entries_per_chunk, all.tasks + first * tasks_per_chunk,
            all.counts + round};
  }
};

// Which of the forward pass's two ways is needed.
struct Verdict {
  u32 unites, inverts;
};
struct JudgeParams {
  Lists lists;
  int tile_queries, tile_keys;
  float cost_of_inverting;  // For each row of a step, where that of a union costs 1.
  Verdict* verdict;
};
constexpr int kJudgeThreads = 1024;

// From the parts that a round has left to its queries' results.
struct JoinParams {
  static constexpr int kColumns = 8;  // For each thread.
  Results results;
  StridedRows parts;
  const float* part_lse;
  const u32* places;
  int tiles_per_query;
  Bundles bundles;
  u32 groups, queries, padded_queries;  // The last two are a group's.
  u32 first_query, end_query;           // Numbered through all chunks.
  const u32* needed;
};
constexpr int kJoinThreads = 256, kJoinBlocksPerSm = 12;

}  // namespace foveate
