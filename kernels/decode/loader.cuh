// The warps that walk a share, evaluate the mask and copy the keys that it keeps. A lane looks
// after one of each tile's keys, and one of its rows. A key that no row keeps is never read.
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
        first_head_(blockIdx.x % params.streams * params.packed_heads),
        key_head_(first_head_ / params.heads_per_key_head) {}

  FOVEATE_INLINE void run() {
    for_each_piece(params_, share_, [&](const DecodePiece& piece) { load(piece); });
    publish([](DecodeStep& step) { step.row_count = 0; });
    await_copies();
  }

 private:
  // Those past the count repeat the last.
  struct Row {
    DecodeRow told;
    int count;
    u32 shared_tiles;
    u32 fewest_shared;  // Of any member.
  };
  // This warp's keys, for the rows `lane` and `lane + 32`, and for any row.
  struct Kept {
    u32 rows[kDecodeLoaders], seen;
  };

  FOVEATE_INLINE u32 own() const { return index_ * kWarpSize + lane_index(); }

  FOVEATE_INLINE void load(const DecodePiece& piece) {
    // The list is read two steps ahead and the table one, so that no copy waits for either.
    ListedTile tile = tile_of(piece, 0, listed(piece, 0)), listed_next = listed(piece, 1);
    int page = page_of(piece, tile);
    const Row row = row_of(piece);
    if (piece.number == 0 && first_head_ == 0 && own() == 0) {
      Cuts& cuts = params_.cuts[piece.request];
      (piece.of_group ? cuts.group : cuts.own) = {share_, piece.pieces};
    }
#pragma unroll 1
    for (int index = 0; index < piece.steps; ++index) {
      const ListedTile next = tile_of(piece, index + 1, listed_next);
      listed_next = listed(piece, index + 2);
      const int next_page = page_of(piece, next);
      const bool evaluates = tile.is_partial(), some_left = tile.index() >= row.fewest_shared;
      const Kept kept = evaluates ? kept_by_mask(piece, tile) : Kept{{}, kAllLanes};
      const Source source = source_of(piece, tile, page, kept.seen);
      publish([&](DecodeStep& step) {
        copy(source, kept.seen);
        step.rows[own()] = row.told;
        if (evaluates) {
          FOVEATE_UNROLL for (int half = 0; half < kDecodeLoaders; ++half) {
            step.kept[half * kWarpSize + lane_index()][index_] = kept.rows[half];
          }
        } else if (some_left) {
          step.kept[own()][0] = step.kept[own()][1] = tile.index() < row.shared_tiles ? ~0U : 0;
        }
        step.seen[index_] = kept.seen;
        if (index_ != 0) return;
        step.first_key = tile.index() * kDecodeKeys, step.row_count = row.count;
        step.partial = evaluates || some_left, step.ends_piece = index + 1 == piece.steps;
      });
      tile = next, page = next_page;
    }
  }

  template <class Fill>
  FOVEATE_INLINE void publish(Fill fill) {
    Barrier& filled = storage_.ring.claim(at_);
    fill(storage_.steps[at_.stage]);
    filled.arrive_after_copies();
    __syncwarp();
    if (lane_index() == 0) filled.arrive();
    at_.advance();
  }

  FOVEATE_INLINE static bool has_list(const DecodePiece& piece) {
    return !piece.of_group && piece.plan.first_partial == RequestPlan::kListed;
  }
  // These two are apart, since a choice beside the load would wait for it.
  FOVEATE_INLINE ListedTile listed(const DecodePiece& piece, int index) const {
    if (!has_list(piece)) return {};
    return params_.lists[i64{piece.request} * params_.list_length + piece.step(index)];
  }
  FOVEATE_INLINE static ListedTile tile_of(const DecodePiece& piece, int index, ListedTile listed) {
    const int tile = (piece.of_group ? 0 : piece.plan.shared_tiles) + piece.step(index);
    const bool partial = !piece.of_group && tile >= piece.plan.first_partial;
    return has_list(piece) ? listed : ListedTile::of(tile, partial);
  }

  FOVEATE_INLINE u32 key_of(const DecodePiece& piece, ListedTile tile) const {
    return min(tile.index() * kDecodeKeys + own(), piece.plan.keys - 1);
  }

  FOVEATE_INLINE int page_of(const DecodePiece& piece, ListedTile tile) const {
    return params_.pages.entry(piece.request, params_.by_page_size.divide(key_of(piece, tile)));
  }

  FOVEATE_INLINE Row row_of(const DecodePiece& piece) const {
    const u32 queries = piece.plan.queries, heads = params_.packed_heads;
    const int count = (piece.of_group ? piece.plan.members : 1) * queries * heads;
    const u32 row = min(own(), count - 1);
    const int query = row / heads % queries, head = first_head_ + row % heads;
    int request = piece.request;
    RequestPlan plan = piece.plan;
    u32 fewest_shared = ~0U;
    if (piece.of_group) {
      const int* members = params_.members + i64{request} * kDecodeRows;
      const auto shared_by = [&](int rank) {
        return params_.plans[members[min(rank, piece.plan.members - 1)]].shared_tiles;
      };
      request = members[row / heads / queries], plan = params_.plans[request];
      const u32 fewer = min(shared_by(lane_index()), shared_by(lane_index() + kWarpSize));
      fewest_shared = __reduce_min_sync(kAllLanes, fewer);
    }
    const Element* from = params_.query.row<Element>(request, head, plan.first_row + query);
    FOVEATE_UNROLL for (int column = 0; column < kShape.head_size;
                        column += DecodeShape::kLine / 2) {
      if (own() < count) prefetch_line(from + column);
    }
    const Parts parts =
        params_.parts_of(request, plan, query, head, piece.of_group, share_ - piece.number);
    return {{request, plan.first_row + query, params_.position_of(query, queries, plan.keys),
             piece.is_final() ? -1 : parts.of(piece.number)},
            count,
            static_cast<u32>(plan.shared_tiles),
            fewest_shared};
  }

  FOVEATE_INLINE Kept kept_by_mask(const DecodePiece& piece, ListedTile tile) const {
    const RequestPlan& plan = piece.plan;
    const int heads = params_.mask_by_head ? params_.packed_heads : 1;
    const Key<1> key{static_cast<int>(key_of(piece, tile)), 0};
    const bool exists = key.start == tile.index() * kDecodeKeys + own();
    Kept kept{};
#pragma unroll 1
    for (int query = 0; query < plan.queries; ++query) {
#pragma unroll 1
      for (int packed = 0; packed < heads; ++packed) {
        const int head = first_head_ + packed;
        const auto row =
            mask_.row(piece.request, head, params_.position_of(query, plan.queries, plan.keys));
        const bool keeps = mask_.element(row, mask_.column(piece.request, head, key), 0);
        const u32 bits = __ballot_sync(kAllLanes, keeps && exists);
        kept.seen |= bits;
        // Later rows have them too, until they get their own.
        const int first_row = query * params_.packed_heads + packed;
        FOVEATE_UNROLL for (int half = 0; half < kDecodeLoaders; ++half) {
          if (half * kWarpSize + lane_index() >= first_row) kept.rows[half] = bits;
        }
      }
    }
    return kept;
  }

  struct Source {
    u64 key, value;  // This lane's.
    u32 real;        // A bit for each lane.
  };

  FOVEATE_INLINE Source source_of(const DecodePiece& piece, ListedTile tile, int page,
                                  u32 seen) const {
    using Stored = Choose<kShape.e4m3_keys, u8, u16>;
    const u32 key = key_of(piece, tile), entry = params_.by_page_size.divide(key);
    const int row = key - entry * params_.pages.size;
    const u32 missing =
        seen & __ballot_sync(kAllLanes, static_cast<u32>(page) >= params_.pages.count);
    if (missing != 0 && lane_index() == __ffs(missing) - 1) [[unlikely]] {
      params_.launch.alarm.raise(Fault::kPage, piece.request, entry, page);
    }
    return {reinterpret_cast<u64>(params_.key.row<Stored>(page, key_head_, row)),
            reinterpret_cast<u64>(params_.value.row<Stored>(page, key_head_, row)),
            seen & ~missing};
  }

  // Eight lanes copy a line.
  FOVEATE_INLINE void copy(const Source& source, u32 seen) const {
    constexpr u32 kAtOnce = kWarpSize / kLineChunks;
    const u32 among = threadIdx.x % kWarpSize / kLineChunks, chunk = threadIdx.x % kLineChunks;
    const u32 real = source.real >> among;
    FOVEATE_UNROLL for (u32 strip = 0; strip < kWarpSize; strip += kStrip) {
      if ((seen >> strip & lowest_bits(kStrip)) == 0) continue;
      FOVEATE_UNROLL for (u32 first = strip; first < strip + kStrip; first += kAtOnce) {
        const auto copy_row = [&](int first_chunk, int size, u64 own_row) {
          const u32 to =
              storage_.address(at_.stage, first % kLineChunks + among, first_chunk + chunk) +
              (index_ * kWarpSize + first - first % kLineChunks) * kShape.row_bytes();
          const u64 row = __shfl_sync(kAllLanes, own_row, first + among);
          const u8* from = reinterpret_cast<const u8*>(row) + chunk * kChunk;
          FOVEATE_UNROLL for (u32 line = 0; line < kShape.chunks(size); line += kLineChunks) {
            if (line + chunk >= kShape.chunks(size)) continue;
            start_copy(to + line * kChunk, from + line * kChunk,
                       (real >> first & 1) == 0 || line + chunk >= size / kShape.per_chunk());
          }
        };
        copy_row(0, kShape.head_size, source.key);
        copy_row(kKeyChunks, kShape.value_size, source.value);
      }
    }
  }

  const DecodeParams& params_;
  const Mask& mask_;
  Storage& storage_;
  int index_, share_, first_head_, key_head_;
  Cursor<kShape.stages> at_;
};

}  // namespace foveate::instance
