// Where a step's keys and values come from. The loader finds out before it waits for a free stage.
#pragma once

#include "kernels/forward/widening.cuh"
#include "kernels/params/forward.h"
#include "kernels/tile/ended_map.cuh"
#include "kernels/tile/shared_tile.cuh"
#include "kernels/walk/steps.cuh"

namespace foveate {

template <ForwardShape kShape>
class DenseSource {
 public:
  using TileColumns = Columns<kShape.tile_keys, kShape.run_keys>;

  // Keys past an end reach only masked scores.
  FOVEATE_INLINE explicit DenseSource(const ForwardParams& params)
      : values_(params.value, params.walk.real_keys<kShape.has_ends>(), params.walk, 0),
        whole_values_(params.whole_value, params.walk.real_keys<kShape.has_ends>(), params.walk,
                      2) {}

  FOVEATE_INLINE void begin_task(const ForwardParams& params, int batch, int key_head) {
    if (batch != at_.batch || key_head != at_.head) times_met_ = 0;
    at_.batch = params.segment<kShape.varlen>(batch).request, at_.head = key_head;
  }
  FOVEATE_INLINE void move_to(const ForwardParams&, const TileColumns& keys) {
    times_met_ = keys.starts[0] == keys_.starts[0] ? times_met_ + 1 : 1;
    keys_ = keys;
  }

  template <bool kOfValues>
  FOVEATE_INLINE void load(const ForwardParams& params, auto& tile, Barrier& done) const {
    // A tile's choosers follow each other, so every stage soon holds it.
    if (kShape.inverted && times_met_ > kShape.stages) return done.arrive();
    const TensorMap& map = kOfValues ? values_.map() : params.key;
    if constexpr (kShape.cluster > 1) {
      tile.template load_together<kShape.cluster>(map, {keys_.starts[0], at_.head, at_.batch}, done,
                                                  rank_in_cluster() + kOfValues);
    } else if (kShape.joins_runs() && keys_.are_consecutive()) {
      const Coordinates first{keys_.starts[0], at_.head, at_.batch};
      tile.load(kOfValues ? whole_values_.map() : params.whole_key,
                kOfValues ? values_.place(first) : first, done);
    } else {
      tile.load(map, kOfValues ? values_.place(at_) : at_, done, keys_);
    }
  }

 protected:
  EndedMap<kShape.has_ends> values_;
  EndedMap<kShape.has_ends && kShape.joins_runs()> whole_values_;
  Coordinates at_{};
  TileColumns keys_{};
  int times_met_ = 0;
};

template <ForwardShape kShape>
class DualSource : public DenseSource<kShape> {
 public:
  FOVEATE_INLINE explicit DualSource(const DualParams& params)
      : DenseSource<kShape>(params),
        tangents_(params.tangents.value, params.walk.real_keys<kShape.has_ends>(), params.walk, 1) {
  }

  // Ahead of `load`.
  template <bool kOfValues>
  FOVEATE_INLINE void join_tangents(const DualParams& params, auto& tile, Barrier& done) const {
    tile.join_load(kOfValues ? tangents_.map() : params.tangents.key,
                   kOfValues ? tangents_.place(this->at_) : this->at_, done, this->keys_);
  }

 private:
  EndedMap<kShape.has_ends> tangents_;
};

// A piece that does not exist arrives as zeros.
template <ForwardShape kShape>
class PagedSource {
 public:
  FOVEATE_INLINE explicit PagedSource(const ForwardParams&) {}

  FOVEATE_INLINE void begin_task(const ForwardParams& params, int batch, int key_head) {
    const Segment own = params.segment<kShape.varlen>(batch);
    request_ = own.request, length_ = own.keys, head_ = key_head;
  }

  FOVEATE_INLINE void move_to(const ForwardParams& params, const auto& keys) {
    Pages pages = params.pages;
    pages.size = kShape.page_size;
    start_ = keys.starts[0];
    FOVEATE_UNROLL for (int first = 0; first < kShape.tile_keys; first += kPieceRows) {
      pages_[first / kPieceRows] = first < left() ? pages.place(request_, start_ + first).page : -1;
    }
  }

  template <bool kOfValues>
  FOVEATE_INLINE void load(const ForwardParams& params, auto& stage, Barrier& done) const {
    auto& tile = landing_in<kShape.e4m3_keys>(stage);
    done.arrive_expecting(sizeof tile);
    if (kOfValues && left() < kShape.tile_keys) return load_last_values(params, tile, done);
    FOVEATE_UNROLL for (int first = 0; first < kShape.tile_keys; first += kPieceRows) {
      tile.start_copies(kOfValues ? params.value : params.key, place_of(first), done, first);
    }
  }

 private:
  static constexpr int kPieceRows = kShape.piece_rows();

  FOVEATE_INLINE int left() const { return length_ - start_; }

  FOVEATE_INLINE Coordinates place_of(int first) const {
    const u32 row = (static_cast<u32>(start_) + first) % kShape.page_size;
    return {kPieceRows == kShape.page_size ? first % kPieceRows : static_cast<int>(row), head_,
            pages_[first / kPieceRows]};
  }

  // Those past the request's end must be zeros, since 0 x NaN is NaN.
  FOVEATE_INLINE void load_last_values(const ForwardParams& params, auto& tile,
                                       Barrier& done) const {
    FOVEATE_UNROLL for (int first = 0; first < kShape.tile_keys; first += kLeastPieceRows) {
      const auto [row, head, page] = place_of(first);
      const int real = left() - first;
      if (real <= 0 || real >= kLeastPieceRows) {
        tile.start_copies(params.least_values, {row, head, real > 0 ? page : -1}, done, first);
        continue;
      }
#pragma unroll 1
      for (int i = 0; i < kLeastPieceRows; ++i) {
        tile.start_copies(params.value_row, {row + i, head, i < real ? page : -1}, done, first + i);
      }
    }
  }

  int request_ = 0, length_ = 0, head_ = 0, start_ = 0;
  int pages_[kShape.tile_keys / kPieceRows] = {};
};

// In 8 bits, all streams lie end to end.
template <ForwardShape kShape>
class NarrowedSource {
 public:
  FOVEATE_INLINE explicit NarrowedSource(const ForwardParams&) {}

  FOVEATE_INLINE void begin_task(const ForwardParams& params, int batch, int key_head) {
    const int request = params.segment<kShape.varlen>(batch).request;
    stream_ = params.narrowed.streams[params.narrowed.stream_of(request, key_head)];
  }
  // A run past the end is masked, and any values that are finite will do.
  FOVEATE_INLINE void move_to(const ForwardParams&, const auto& keys) {
    FOVEATE_UNROLL for (int run = 0; run < keys_.kRuns; ++run) {
      keys_.starts[run] = stream_.first + (keys.starts[run] < stream_.keys ? keys.starts[run] : 0);
    }
  }

  // Ahead of the keys' `load`.
  FOVEATE_INLINE void join_scales(const ForwardParams& params, auto& scales, Barrier& done) const {
    done.expect(sizeof scales);
    start_copies(scales, params.narrowed.scales, done);
  }

  template <bool kOfValues>
  FOVEATE_INLINE void load(const ForwardParams& params, auto& tile, Barrier& done) const {
    if constexpr (kOfValues) {
      done.arrive_expecting(sizeof tile.groups);
      start_copies(tile.groups, params.narrowed.values, done);
    } else {
      tile.load(params.key, {}, done, keys_);
    }
  }

 private:
  template <class Group>
  FOVEATE_INLINE void start_copies(Group* to, const void* from, Barrier& done) const {
    constexpr int kGroups = kShape.run_keys / kGroupKeys;
    FOVEATE_UNROLL for (int run = 0; run < keys_.kRuns; ++run) {
      bulk_load(to + run * kGroups,
                static_cast<const Group*>(from) + static_cast<u32>(keys_.starts[run]) / kGroupKeys,
                kGroups * sizeof(Group), done);
    }
  }

  KeyStream stream_{};
  Columns<kShape.tile_keys, kShape.run_keys> keys_{};
};

template <ForwardShape kShape>
using PlainSource = Choose<kShape.page_size == 0, DenseSource<kShape>, PagedSource<kShape>>;
template <ForwardShape kShape>
using StepSource = Choose<kShape.eight_bits, NarrowedSource<kShape>,
                          Choose<kShape.tangents, DualSource<kShape>, PlainSource<kShape>>>;

}  // namespace foveate
