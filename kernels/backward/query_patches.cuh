// How Hopper makes a step's share of the query's gradient. The scores' gradients go through shared
// memory, which transposes them and joins the two warpgroups' keys. Each warp then makes one patch.
#pragma once

#include "kernels/backward/storage.cuh"
#include "kernels/selected/round_sums.cuh"
#include "kernels/tile/matmul.cuh"

namespace foveate {

template <class Element, BackwardShape kShape, class Score>
class QueryPatches {
  using Sums = Choose<kShape.selects(), BundleSums<Element, kShape>, QuerySums<Element, kShape>>;
  using Storage = BackwardStorage<Element, kShape, Score>;
  using DScores = RegisterTile<Element, kShape.tile_columns>;

 public:
  using Patch = typename Sums::Patch;

  FOVEATE_INLINE QueryPatches(const BackwardParams& params, Storage& storage, int warp)
      : params_(params), storage_(storage), warp_(warp) {}

  // Before a step's turn. With `first`, its task has had no other.
  FOVEATE_INLINE void begin_step(const DScores& d_scores, bool first) {
    if constexpr (!kShape.relays) buffer_ = uniform<true>(buffer_);
    if constexpr (kShape.publishes_early()) {
      // The patches of the turns before must have read the buffer.
      warp_ >= 4 || first ? named_barrier_wait<128>(kWasRead + 1 + warp_ / 4)
                          : named_barrier_wait<256>(kWasRead);
      publish(d_scores);
    }
  }

  // After a step's turn, for its patch.
  FOVEATE_INLINE void await_share() {
    if constexpr (kShape.relays) {
      storage_.relay.await(at_);
      const Own& share = storage_.relay.share(at_);
      next_role_ = share.role, next_place_ = share.place;
    }
  }

  // Before the turn in which the last step's patch starts, if there was one.
  FOVEATE_INLINE void prepare(Patch& patch, bool first) {
    if constexpr (kShape.relays) {
      role_ = uniform<true>(first ? kNoShare : next_role_);
      due_ = next_place_ * kStrips + strip();
      patch.clear();
      if (is(Own::kResumes)) Sums::load(params_.query_sums, due_, slab(), patch);
    }
  }

  // In a warpgroup's turn, it starts the last step's patch. Where this step's half is published in
  // the turn too, the turns alone order all accesses to the two buffers. A task's first patch is of
  // stale memory, and is not added: ptxas would serialise a matmul that ran only sometimes.
  FOVEATE_INLINE void start(Patch& patch, u32 row_stage) const {
    // A lone warpgroup takes no turns.
    if constexpr (kShape.warpgroups == 1) named_barrier_wait<128>(1);
    const int group = warp_ / 4;
    start_matmul<Element, kShape.tile_rows(), true, true>(
        patch, storage_.d_scores[buffer_].by_rows(kSplitsQueries ? group : 0),
        storage_.row_products[row_stage].by_rows(kSplitsQueries ? 0 : group), is(Own::kResumes));
  }

  // Once the patch is there.
  FOVEATE_INLINE void end_step(Patch& patch, const DScores& d_scores, const Task& task,
                               const auto& columns, bool last) {
    if (kShape.publishes_early() && warp_ >= 4 && !last) named_barrier_arrive<256>(kWasRead);
    add(patch);
    if constexpr (!kShape.relays) {
      due_ = Sums::place_of(params_, task, columns, strip() * kWarpRows);
    }
    if constexpr (!kShape.publishes_early()) publish(d_scores);
    buffer_ ^= 1;
  }

  FOVEATE_INLINE void add(Patch& patch) {
    if constexpr (kShape.relays) {
      if (__builtin_expect(is(Own::kAdds), true)) {
        Sums::add(params_.query_sums, due_, slab(), patch);
      } else if (is(Own::kStores)) {
        Sums::store(params_.query_sums, due_, slab(), patch);
      } else if (is(Own::kFinishes)) {
        const Own& share = storage_.relay.share(at_);
        __builtin_assume(__isGlobal(share.gradient));
        const int row = strip() * kWarpRows;
        Sums::round(params_, share.gradient + row * params_.d_query.strides[2], share.rows - row,
                    slab(), patch);
      }
    } else {
      Sums::add(params_, due_, slab(), patch);
      due_ = Sums::nowhere();
    }
  }

  // After `add`, and outside the turn, where every instruction keeps the tensor cores waiting.
  FOVEATE_INLINE void hand_on() {
    if constexpr (kShape.relays) {
      if (!is(kNoShare)) storage_.relay.note_added(at_), at_.advance();
    }
  }

 private:
  using Own = Share<Element>;
  static constexpr bool kSplitsQueries = kShape.tile_columns > kSlabColumns;  // Or else the head.
  static constexpr int kWasRead = 3;  // The first named barrier after those of the turns.
  static constexpr int kNoShare = Own::kStop, kStrips = kShape.tile_columns / kWarpRows;

  FOVEATE_INLINE void publish(const DScores& d_scores) {
    storage_.d_scores[buffer_ ^ 1].write_warp_rows(warp_ * kWarpRows, d_scores);
    fence_async_proxy();
  }

  FOVEATE_INLINE int strip() const { return kSplitsQueries ? warp_ : warp_ % 4; }
  FOVEATE_INLINE int slab() const { return kShape.slabs() == 1 ? 0 : warp_ / 4; }
  FOVEATE_INLINE bool is(int role) const { return kShape.relays && (role_ & role) != 0; }

  const BackwardParams& params_;
  Storage& storage_;
  int warp_;
  u32 buffer_ = 0;
  typename Sums::Place due_ = Sums::nowhere();  // Of the patch that the next turn makes.
  typename Relay<Element, kShape>::At at_;
  int role_ = 0, next_role_ = 0;
  u32 next_place_ = 0;
};

}  // namespace foveate
