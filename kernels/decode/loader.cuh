// The warps that walk a share, evaluate the mask and copy the keys that it keeps. All of them do
// the first two, and each copies some strips. A key that no row keeps is never read.
#pragma once

#include "kernels/decode/shares.cuh"
#include "kernels/decode/storage.cuh"

namespace foveate::instance {

class Loader {
 public:
  FOVEATE_INLINE Loader(const DecodeParams& params, const Mask& mask, Storage& storage, int index)
      : params_(params),
        mask_(mask),
        storage_(storage),
        index_(index),
        share_(blockIdx.x / params.streams),
        first_head_(blockIdx.x % params.streams * params.packed_heads) {}

  FOVEATE_INLINE void run() {
    for_each_piece(params_, share_, [&](const DecodePiece& piece) { load(piece); });
    publish([] {}, [](DecodeStep& step) { step.row_count = 0; });
    await_copies();
  }

 private:
  // A lane looks after two of a tile's keys, and two of its rows.
  static constexpr int kEach = 2;
  static_assert(kEach * kWarpSize == kDecodeKeys && kEach * kWarpSize == kDecodeRows);
  FOVEATE_INLINE static int own(int which) { return which * kWarpSize + lane_index(); }

  // Those past the count repeat the last.
  struct Rows {
    int count;
    DecodeRow rows[kEach];
    int shared_tiles[kEach];
  };
  struct Kept {
    u64 rows[kEach], seen;
    bool partial;
  };
  struct TilePages {
    int of[kEach];
  };

  FOVEATE_INLINE void load(const DecodePiece& piece) {
    // The list is read two steps ahead and the table one, so that no copy waits for either.
    ListedTile tile = tile_of(piece, 0), next = tile_of(piece, 1);
    const Rows rows = rows_of(piece);
    TilePages pages = pages_of(piece, tile);
    if (piece.number == 0 && first_head_ == 0 && index_ == 0 && lane_index() == 0) {
      Cuts& cuts = params_.cuts[piece.request];
      (piece.of_group ? cuts.group : cuts.own) = {share_, piece.pieces};
    }
#pragma unroll 1
    for (int index = 0; index < piece.steps; ++index) {
      const ListedTile after_next = tile_of(piece, index + 2);
      const TilePages next_pages = pages_of(piece, next);
      const Kept kept = piece.of_group ? kept_by_group(rows, tile) : kept_by_mask(piece, tile);
      const bool last = index + 1 == piece.steps;
      if (kept.seen != 0 || last) {
        publish([&] { copy(piece, tile, pages, kept.seen); },
                [&](DecodeStep& step) {
                  FOVEATE_UNROLL for (int which = 0; which < kEach; ++which) {
                    step.rows[own(which)] = rows.rows[which];
                    step.kept[own(which)] = kept.rows[which];
                  }
                  step.seen = kept.seen, step.first_key = tile.index * kDecodeKeys;
                  step.row_count = rows.count, step.partial = kept.partial, step.ends_piece = last;
                });
      }
      tile = next, next = after_next, pages = next_pages;
    }
  }

  template <class Copy, class Describe>
  FOVEATE_INLINE void publish(Copy copy, Describe describe) {
    Barrier& filled = storage_.ring.claim(at_);
    copy();
    filled.arrive_after_copies();
    if (index_ == 0) {
      describe(storage_.steps[at_.stage]);
      __syncwarp();
      if (lane_index() == 0) filled.arrive();
    }
    at_.advance();
  }

  FOVEATE_INLINE ListedTile tile_of(const DecodePiece& piece, int index) const {
    const int step = piece.step(min(index, piece.steps - 1));
    if (piece.of_group) return {static_cast<u32>(step), false};
    return params_.lists[i64{piece.request} * params_.list_length + step];
  }

  FOVEATE_INLINE static u32 key_of(const DecodePiece& piece, ListedTile tile, int which) {
    return min(tile.index * kDecodeKeys + own(which), piece.plan.keys - 1);
  }

  FOVEATE_INLINE TilePages pages_of(const DecodePiece& piece, ListedTile tile) const {
    TilePages pages;
    FOVEATE_UNROLL for (int which = 0; which < kEach; ++which) {
      pages.of[which] =
          params_.pages.entry(piece.request, key_of(piece, tile, which) / params_.pages.size);
    }
    return pages;
  }

  FOVEATE_INLINE Rows rows_of(const DecodePiece& piece) const {
    const u32 queries = piece.plan.queries, heads = params_.packed_heads;
    Rows rows;
    rows.count = (piece.of_group ? piece.plan.members : 1) * queries * heads;
    FOVEATE_UNROLL for (int which = 0; which < kEach; ++which) {
      const u32 row = min(own(which), rows.count - 1);
      const int query = row / heads % queries, head = first_head_ + row % heads;
      int request = piece.request;
      RequestPlan plan = piece.plan;
      if (piece.of_group) {
        request = params_.members[i64{request} * kDecodeRows + row / heads / queries];
        plan = params_.plans[request];
      }
      const int part =
          params_.parts_of(request, plan, query, head, piece.of_group, share_ - piece.number).of(piece.number);
      rows.rows[which] = {request, plan.first_row + query,
                          params_.position_of(query, queries, plan.keys),
                          piece.is_final() ? -1 : part};
      rows.shared_tiles[which] = plan.shared_tiles;
    }
    return rows;
  }

  FOVEATE_INLINE static Kept kept_by_group(const Rows& rows, ListedTile tile) {
    Kept kept{{}, ~u64{0}};
    FOVEATE_UNROLL for (int which = 0; which < kEach; ++which) {
      kept.rows[which] = tile.index < rows.shared_tiles[which] ? ~u64{0} : 0;
    }
    kept.partial = __any_sync(kAllLanes, (kept.rows[0] & kept.rows[1]) == 0);
    return kept;
  }

  FOVEATE_INLINE Kept kept_by_mask(const DecodePiece& piece, ListedTile tile) const {
    if (!tile.partial) return {{}, ~u64{0}, false};
    const RequestPlan& plan = piece.plan;
    const int heads = params_.mask_by_head ? params_.packed_heads : 1;
    Kept kept{{}, 0, true};
#pragma unroll 1
    for (int query = 0; query < plan.queries; ++query) {
#pragma unroll 1
      for (int packed = 0; packed < heads; ++packed) {
        const int head = first_head_ + packed;
        const auto row =
            mask_.row(piece.request, head, params_.position_of(query, plan.queries, plan.keys));
        u64 bits = 0;
        FOVEATE_UNROLL for (int which = 0; which < kEach; ++which) {
          const Key<1> key{static_cast<int>(key_of(piece, tile, which)), 0};
          const bool keeps = mask_.element(row, mask_.column(piece.request, head, key), 0) &&
                             key.start == tile.index * kDecodeKeys + own(which);
          bits |= u64{__ballot_sync(kAllLanes, keeps)} << which * kWarpSize;
        }
        kept.seen |= bits;
        FOVEATE_UNROLL for (int which = 0; which < kEach; ++which) {
          if (own(which) >= query * params_.packed_heads + packed) kept.rows[which] = bits;
        }
      }
    }
    return kept;
  }

  FOVEATE_INLINE void copy(const DecodePiece& piece, ListedTile tile, const TilePages& pages,
                           u64 seen) const {
    using Stored = Choose<kShape.e4m3_keys, u8, u16>;
    const int key_head = first_head_ / params_.heads_per_key_head;
    FOVEATE_UNROLL for (int which = 0; which < kEach; ++which) {
      const u32 key = key_of(piece, tile, which), page = pages.of[which];
      const int row = key % params_.pages.size;
      const bool wanted = (seen >> own(which) & 1) != 0, exists = page < params_.pages.count;
      if (wanted && !exists) {
        params_.launch.alarm.raise(Fault::kPage, piece.request, key / params_.pages.size,
                                   pages.of[which]);
      }
      const u32 real = __ballot_sync(kAllLanes, wanted && exists);
      const auto key_at = reinterpret_cast<u64>(params_.key.row<Stored>(page, key_head, row));
      const auto value_at = reinterpret_cast<u64>(params_.value.row<Stored>(page, key_head, row));
#pragma unroll 1
      for (int half = index_; half < kWarpSize / kStrip; half += kShape.loaders) {
        if (!sees_strip(seen, which * kWarpSize / kStrip + half)) continue;
        // Eight lanes copy a line.
        FOVEATE_UNROLL for (int first = 0; first < kStrip; first += kWarpSize / kLineChunks) {
          const int lane = half * kStrip + first + lane_index() / kLineChunks;
          const bool zeros = (real >> lane & 1) == 0;
          copy_row<0, kShape.head_size>(which * kWarpSize + lane,
                                        __shfl_sync(kAllLanes, key_at, lane), zeros);
          copy_row<kKeyChunks, kShape.value_size>(which * kWarpSize + lane,
                                                  __shfl_sync(kAllLanes, value_at, lane), zeros);
        }
      }
    }
  }

  template <int kFirstChunk, int kSize>
  FOVEATE_INLINE void copy_row(int key, u64 from, bool zeros) const {
    const int own = threadIdx.x % kLineChunks;
    const u32 to = storage_.address(at_.stage, key, kFirstChunk + own);
    const u8* chunks = reinterpret_cast<const u8*>(from) + own * kChunk;
    FOVEATE_UNROLL for (int first = 0; first < kShape.chunks(kSize); first += kLineChunks) {
      if (first + own >= kShape.chunks(kSize)) continue;
      start_copy(to + first * kChunk, chunks + first * kChunk,
                 zeros || first + own >= kSize / kShape.per_chunk());
    }
  }

  const DecodeParams& params_;
  const Mask& mask_;
  Storage& storage_;
  int index_, share_, first_head_;
  Cursor<kShape.stages> at_;
};

}  // namespace foveate::instance
