// Paged attention for short requests. A plan finds each request's kept tiles of keys, those are all
// laid end to end and cut into equal shares, and a last kernel merges what was cut.
#pragma once

#include "kernels/params/results.h"
#include "kernels/params/varlen.h"

namespace foveate {

constexpr int kDecodeKeys = 64, kDecodeRows = 64;  // Of a tile.
constexpr int kStrip = 16;                         // The rows and keys that a warp takes at once.
constexpr int kDecodeWarps = kDecodeRows / kStrip, kDecodeLoaders = kDecodeKeys / 32;
constexpr int kDecodeThreads = (kDecodeWarps + kDecodeLoaders) * 32;
// A request shares its prefix only within its cohort: as many requests as a planner has threads.
constexpr int kCohort = 256;
constexpr int kLeastSharedKeys = 256;
constexpr int kDecodeMergeThreads = 128;

// One head of one query.
struct alignas(16) DecodeRow {
  int request, row, position;  // As the tensors and the functions know it.
  int part;                    // Where its results go, or -1 if they are final.
};

// What the loader tells the consumers.
struct DecodeStep {
  DecodeRow rows[kDecodeRows];
  u32 kept[kDecodeRows][kDecodeLoaders];  // A bit for each key, if `partial`.
  u32 seen[kDecodeLoaders];  // The keys that any row keeps. The others are zeros, or are not there.
  int first_key, row_count;  // After the last step comes one without rows.
  bool partial, ends_piece;
};

struct DecodeShape {
  int head_size, value_size;
  bool e4m3_keys;  // And values.
  int stages, blocks_per_sm;

  static constexpr int kChunk = 16, kLine = 128, kLanes = 32;
  static constexpr int kStatisticsBytes = 2 * kLanes * 16, kBarrierBytes = 16;

  FOVEATE_INLINE constexpr int per_chunk() const { return e4m3_keys ? kChunk : kChunk / 2; }
  // A matmul takes two chunks at once, so zeros may follow the real ones.
  FOVEATE_INLINE constexpr int chunks(int size) const { return round_up(size / per_chunk(), 2); }
  FOVEATE_INLINE constexpr int padded(int size) const { return chunks(size) * per_chunk(); }
  // A row of a stage is a key and then its value.
  FOVEATE_INLINE constexpr int row_bytes() const {
    return round_up((chunks(head_size) + chunks(value_size)) * kChunk, kLine);
  }
  // When a piece ends, two warps hand over their sums through its last stage.
  FOVEATE_INLINE constexpr int stage_bytes() const {
    return greater(kDecodeKeys * row_bytes(), 2 * kStrip * padded(value_size) * 4);
  }
  FOVEATE_INLINE constexpr int shared_bytes() const {
    constexpr int kBeside = static_cast<int>(sizeof(DecodeStep)) + kStatisticsBytes + kBarrierBytes;
    return round_up(stages * (stage_bytes() + kBeside), kLine);
  }
};

// Requests with the same first pages form a group, whose queries fill one tile. Its leader's table
// is read for all of them.
struct alignas(16) RequestPlan {
  int first_row, queries, keys;  // One that is not short has no queries.
  int own_tiles;                 // Those that it reads itself.
  int shared_tiles;              // The first so many are its group's. No member has more than the
  int leader, rank, members;     // leader, whose rank is 0.
  // Unless it is kListed, the own tiles are all after the shared ones, and those before this one
  // are full.
  int first_partial;
  int long_steps;  // For a long request, about as many steps as would take the same time.

  static constexpr int kListed = -1;

  FOVEATE_INLINE int group_steps() const { return rank == 0 ? shared_tiles : 0; }
  FOVEATE_INLINE int steps() const { return group_steps() + own_tiles; }
};

// An entry of a request's list.
struct ListedTile {
  u32 bits;

  FOVEATE_INLINE static ListedTile of(u32 index, bool partial) {
    return {2 * index + (partial ? 1 : 0)};
  }
  FOVEATE_INLINE u32 index() const { return bits / 2; }
  FOVEATE_INLINE bool is_partial() const { return bits % 2 != 0; }
};

// Divides numbers below 2^31 by multiplying.
struct Divisor {
  u32 factor, shift;

  static constexpr Divisor of(u32 divisor) {
    u32 shift = 31;
    while (u64{1} << (shift - 31) < divisor) ++shift;
    return {static_cast<u32>(ceil_div<u64>(u64{1} << shift, divisor)), shift};
  }
  FOVEATE_INLINE u32 divide(u32 number) const {
    return static_cast<u32>(u64{number} * factor >> shift);
  }
};

// How a request's own tiles, and its group's, were cut into pieces.
struct alignas(8) Cut {
  int first_share, pieces;
};
struct Cuts {
  Cut own, group;
};

// Where pieces leave their results. The first piece of a request or group has room with the
// request. Any other begins a share, and has room with that.
struct PartLayout {
  int rows_per_request;  // Or 0, if they lie as the packed queries do.
  int of_groups, of_shares, tile_rows;
};

struct Parts {
  int first, later, stride;

  FOVEATE_INLINE int of(int piece) const { return piece == 0 ? first : later + piece * stride; }
};

struct DecodeParams {
  SegmentParams launch;  // It has no segments.
  Varlen varlen;         // Nor has this.
  Pages pages;
  Divisor by_page_size;
  StridedRows query, key, value;
  Results results;
  float exponent_scale;
  int packed_heads, heads_per_key_head;
  int streams, shares;        // A thread block takes one share for one stream of packed heads.
  int query_lanes;            // How many of a request's queries are merged side by side.
  int merging_shift, slices;  // 2^shift lanes hold a slice of a row's columns.
  bool mask_by_head, shares_prefixes, fixed_cuts;
  bool leaves_room;  // For the long requests, which run at the same time.

  RequestPlan* plans;  // Null if the call is too small to be worth planning.
  Cuts* cuts;
  int* members;       // [leader][rank]
  ListedTile* lists;  // [request][tile]
  int list_length;
  PartLayout parts;

  // Fixed cuts follow from the request alone, and its pieces' rows all have room with it.
  static constexpr int kFixedRows = 32, kShortestFixedPiece = 8;
  FOVEATE_INLINE static int fixed_piece(const RequestPlan& plan) {
    return greater(kShortestFixedPiece,
                   ceil_div(plan.own_tiles, greater(kFixedRows / plan.queries, 1)));
  }

  // One of an unsound length is reported, and reads nothing.
  FOVEATE_INLINE Segment short_request(int request) const {
    Segment all = launch.requests.whole(request);
    if (all.queries > launch.longest_short) all.queries = 0;
    if (all.queries == 0 || !launch.requests.has_sound_length(request)) all.keys = 0;
    return all;
  }
  // Alone, and with all its tiles partial.
  FOVEATE_INLINE static RequestPlan plain_plan(const Segment& of) {
    return {of.first_row,
            of.queries,
            of.keys,
            ceil_div(of.keys, kDecodeKeys),
            0,
            of.request,
            0,
            1,
            0,
            0};
  }
  FOVEATE_INLINE RequestPlan plan_of(int request) const {
    return plans != nullptr ? plans[request] : plain_plan(short_request(request));
  }
  // The functions take no negative position, so they were made to subtract this again.
  FOVEATE_INLINE int position_of(int query, int queries, int keys) const {
    return keys - queries + query + launch.longest_short;
  }

  // Of one row, for the pieces of its request or of its group. The first lies in `first_share`.
  FOVEATE_INLINE Parts parts_of(int request, const RequestPlan& plan, int query, u32 head,
                                bool of_group, int first_share) const {
    const int row = parts.rows_per_request > 0 ? request * parts.rows_per_request : plan.first_row;
    const int first =
        (of_group ? parts.of_groups : 0) + (row + query) * launch.heads + static_cast<int>(head);
    if (fixed_cuts) return {first, first, plan.queries * launch.heads};
    const int place = ((of_group ? plan.rank * plan.queries : 0) + query) * packed_heads;
    const auto in_stream =
        static_cast<int>(head / packed_heads * parts.tile_rows + head % packed_heads);
    const int per_share = streams * parts.tile_rows;
    return {first, parts.of_shares + first_share * per_share + in_stream + place, per_share};
  }
};

}  // namespace foveate
