// How a persistent kernel walks over a plan. The names are those of a pass whose tasks are tiles of
// queries. A pass over tiles of keys walks the transposed plan, where the two have swapped roles.
#pragma once

#include "kernels/params/plan.h"

namespace foveate {

constexpr int kWarpgroupRows = 64;
constexpr int kWarpRows = 16;
constexpr int kSlabColumns = 64;  // 128 bytes, the width of the swizzle.
constexpr int kSharedBytesPerSm = 228 * 1024;
constexpr int kReservedBytesPerBlock = 1024;

constexpr int tile_bytes(int rows, int columns) {
  return rows * round_up(columns, kSlabColumns) * 2;
}

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// How (batch, head, query tile, split) tasks are numbered.
struct Schedule {
  int batches, heads, queries, keys;
  int heads_per_key_head;
  int packed_heads, packed_queries;  // A tile's rows: this many heads of this many queries.
  int member_batches, member_heads;  // A tile of keys goes through all that share it, in turn.
  int query_tiles, splits;
  int parts;  // How many pieces of split tiles each stream has room for, in the backward pass.
  int streams_per_group;  // A stream is one batch's packed heads. A group's keys stay in L2.
  int last_group;         // Its first stream. It takes all that are left.
  u32 tasks;

  FOVEATE_INLINE int ranks() const { return query_tiles + parts; }
};

// An entry of a stream's task list: one of the `splits` pieces of a tile, or with 0, nothing. The
// pieces of a split tile follow each other, within the first `parts` entries.
struct alignas(8) Piece {
  int tile;
  u16 split, splits;
};

struct Walk {
  Schedule schedule;
  Plan plan;
  StoredBits stored_bits;
  u32* tickets;   // Zero before and after a launch. Null if each block has one task.
  Piece* pieces;  // [slice][rank], if the schedule has parts.

  FOVEATE_INLINE Piece piece(int batch, int head, int rank) const {
    return pieces[plan.tiling.slice(batch, head) * schedule.ranks() + rank];
  }
};

struct BalanceParams {
  Walk walk;
  int workers;  // That one of the launch's last streams can count on.
};
constexpr int kLeastStepsInPiece = 8, kMostPieces = 32;

}  // namespace foveate
