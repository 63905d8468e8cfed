// How a kernel walks over a plan. The names are those of a pass whose tasks are tiles of
// queries. A pass over tiles of keys walks the transposed plan, where the two have swapped roles.
#pragma once

#include "kernels/params/ends.h"
#include "kernels/params/plan.h"

namespace foveate {

constexpr int kWarpgroupRows = 64;
constexpr int kWarpRows = 16;
constexpr int kSlabColumns = 64;           // 128 bytes, the width of the swizzle.
constexpr int kWidestResult = 256;         // Of one wgmma, and of a warpgroup's registers.
constexpr int kRegistersBesideTiles = 32;  // For addresses, counters and the softmax's statistics.
constexpr int kSharedBytesPerSm = 228 * 1024;
constexpr int kReservedBytesPerBlock = 1024;

constexpr int shared_budget(int blocks_per_sm) {
  return kSharedBytesPerSm / blocks_per_sm - kReservedBytesPerBlock;
}

constexpr int tile_bytes(int rows, int columns) {
  return rows * round_up(columns, kSlabColumns) * 2;
}

// It may lie either way, and `columns` may leave a slab part empty.
constexpr int bias_tile_bytes(int rows, int columns, int entry_bytes) {
  return tile_bytes(rows, columns * entry_bytes / 2);
}

// How the portable path lays a tile over its warps. On Hopper it is all 0.
struct WarpGrid {
  int down, strips;  // Warps along the rows, each with this many strips of 16.
  int slices;        // Warps with the same rows, each with a slice of the results' columns.
  int element_bytes;
  int copies_floats = 0;  // A flag. See `resident_bytes`.

  constexpr bool portable() const { return down > 0; }
  constexpr int rows() const { return down * strips * kWarpRows; }
  constexpr int threads() const { return down * slices * 32; }
  constexpr int padded_bytes(int rows, int columns) const {
    return rows * (columns * element_bytes + 16);
  }
  // A tile that a task keeps. In fp32, unless it is copied, it stays in global memory, and only its
  // rows' addresses count.
  constexpr bool reads_in_place() const { return element_bytes == 4 && copies_floats == 0; }
  constexpr int resident_bytes(int rows, int columns) const {
    return reads_in_place() ? 8 * rows + 16 : padded_bytes(rows, columns);
  }
};

struct WalkShape {
  int tile_queries, tile_keys, run_keys;
  bool may_pack, may_split, has_members, may_have_list;
  int cluster = 1;
  bool one_tile = false;  // A task's steps are the same tile of its members.
  bool in_order = false;  // The last tiles of rows come first, and each one's steps go upwards.
  bool is_cut = false;    // See CutTile.
  bool may_interleave = false;  // See Schedule::interleaves.
  bool in_rounds = false;
};

struct alignas(64) TensorMap {
  u64 opaque[16];
};

constexpr int kEndedMapsPerBlock = 4;

struct Place {
  int batch, first_head;
  u32 stream, rank;
};

// The streams that other launches take. A launch numbers its own from 0.
struct Round {
  i64 before = 0, after = 0;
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
  // Where all tiles have the same work, those from here on would leave the last wave half empty.
  // So each has this many pieces, which count as tasks.
  u32 whole_tasks;
  int tail_splits;
  // A task's member heads take each step in turn, not one whole row after the other. Then all tasks
  // pass through memory on the same path, and find in L2 what the one before them has fetched.
  bool interleaves;
  bool by_head;  // A head's batches follow each other, so that the bias they share stays in L2.
  Round round;

  FOVEATE_INLINE int ranks() const { return query_tiles + parts; }

  // Groups of streams follow each other. Within a group, the longest tasks come first. Only kernels
  // that run in rounds pass `own`, which spares the others its registers.
  FOVEATE_INLINE Place place(u32 number, u32 ranks, u32 heads_per_stream, Round own = {}) const {
    const u32 its_stream = number / ranks, tail = last_group, group = streams_per_group;
    const u32 first = its_stream >= tail ? tail : its_stream - its_stream % group;
    const auto others = static_cast<u32>(own.before + own.after);
    const u32 streams = its_stream >= tail ? batches * (heads / heads_per_stream) - others - first
                                           : lesser(group, tail - first);
    const u32 within = number - first * ranks;
    return place_in(first + within % streams, within / streams, heads_per_stream, own);
  }
  FOVEATE_INLINE Place place_in(u32 stream, u32 rank, u32 heads_per_stream, Round own) const {
    const u32 inner = by_head ? batches : heads / heads_per_stream;
    const auto among_all = static_cast<u32>(own.before + stream);
    const u32 slow = among_all / inner, fast = among_all % inner;
    return {static_cast<int>(by_head ? fast : slow),
            static_cast<int>((by_head ? slow : fast) * heads_per_stream), stream, rank};
  }
};

// An entry of a stream's task list: one of the `splits` pieces of a tile, or with 0, nothing. The
// pieces of a split tile follow each other, within the first `parts` entries.
struct alignas(8) Piece {
  int tile;
  u16 split, splits;
};

struct Assignment {
  int batch, first_head;
  Piece piece;
  int part;  // Which of the launch's parts takes its sums, if the tile is split.
};

struct Walk {
  Schedule schedule;
  Plan plan;
  StoredBits stored_bits;
  u32* tickets;   // Zero before and after a launch. If null, the blocks take the tasks in turn.
  Piece* pieces;  // [slice][rank], if the schedule has parts.
  Ends ends;
  TensorMap* ended_maps;  // With those, room for each block's.

  // How many can be loaded.
  template <bool kEnds>
  FOVEATE_INLINE u32 real_queries() const {
    return kEnds ? ends.queries.within(schedule.queries) : schedule.queries;
  }
  template <bool kEnds>
  FOVEATE_INLINE u32 real_keys() const {
    return kEnds ? ends.keys.within(schedule.keys) : schedule.keys;
  }

  FOVEATE_INLINE int tile_at(Place place) const {
    return plan.ranked(plan.tiling.first_row(place.batch, place.first_head),
                       static_cast<int>(place.rank));
  }

  // These two are for the backward pass.
  FOVEATE_INLINE Assignment assignment(u32 task, u32 heads_per_stream, Round round) const {
    const u32 whole = lesser(task, schedule.whole_tasks), part = task - whole;
    const Place place = schedule.place(whole + part / schedule.tail_splits, schedule.ranks(),
                                       heads_per_stream, round);
    if (schedule.parts > 0) return listed(place);
    const auto splits = static_cast<u16>(task < schedule.whole_tasks ? 1 : schedule.tail_splits);
    return {place.batch,
            place.first_head,
            {tile_at(place), static_cast<u16>(part % schedule.tail_splits), splits},
            static_cast<int>(part)};
  }
  FOVEATE_INLINE Assignment owner_of(u32 part) const {
    if (schedule.parts == 0) {
      return assignment(schedule.whole_tasks + part, schedule.member_heads, schedule.round);
    }
    return listed(schedule.place_in(part / schedule.parts, part % schedule.parts,
                                    schedule.member_heads, schedule.round));
  }

  FOVEATE_INLINE Assignment listed(Place place) const {
    const i64 slice = plan.tiling.slice(place.batch, place.first_head);
    return {place.batch, place.first_head, pieces[slice * schedule.ranks() + place.rank],
            static_cast<int>(place.stream * schedule.parts + place.rank)};
  }
};

struct BalanceParams {
  Walk walk;
  int workers;  // That one of the launch's last streams can count on.
  int runs_per_step;
};
constexpr int kLeastStepsInPiece = 8, kMostPieces = 32;

}  // namespace foveate
