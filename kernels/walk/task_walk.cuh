// From a ticket to a task, and from its row of the plan to its steps. A whole warp does this.
#pragma once

#include "kernels/params/walk.h"
#include "kernels/walk/kept_tiles.cuh"
#include "kernels/walk/steps.cuh"

namespace foveate {

template <WalkShape kShape>
class TaskWalk {
 public:
  using TileColumns = Columns<kShape.tile_keys, kShape.run_keys>;

  // A step whose runs are spread over the lanes.
  struct Move : Step {
    int start;

    FOVEATE_INLINE TileStep<TileColumns> for_all_lanes() const {
      TileStep<TileColumns> step{{uniform(flags)}};
      FOVEATE_UNROLL for (int run = 0; run < TileColumns::kRuns; ++run) {
        step.columns.starts[run] = __shfl_sync(kAllLanes, start, run);
      }
      return step;
    }
  };

  FOVEATE_INLINE TaskWalk(const Walk& walk, u32 ticket) : walk_(walk) {
    const Schedule& schedule = walk.schedule;
    const u32 heads_per_stream = kShape.has_members ? schedule.member_heads : packed_heads();
    if constexpr (kShape.may_have_list) {
      const Assignment assigned =
          walk.assignment(ticket, heads_per_stream, kShape.in_rounds ? schedule.round : Round{});
      task_ = {assigned.batch, assigned.first_head, assigned.piece.tile * kShape.tile_queries,
               assigned.piece.splits > 1 ? assigned.part : Task::kWhole};
      others_to_pass_ = assigned.piece.split, listed_splits_ = assigned.piece.splits;
    } else if constexpr (kShape.cluster > 1) {
      const Place place = schedule.place(ticket / kShape.cluster, schedule.query_tiles, 1);
      const int tile = place.rank * kShape.cluster + ticket % kShape.cluster;
      task_ = {place.batch, place.first_head, tile * kShape.tile_queries, 0};
    } else if constexpr (kShape.is_cut) {
      const Place place = schedule.place(ticket, schedule.query_tiles, 1);
      cut_tile_ = walk.tile_at(place);
      const i64 row = walk.plan.tiling.first_row(place.batch, place.first_head) + cut_tile_;
      // Short tasks wait for this warp's trips to memory, so these go together.
      const int words = walk.plan.tiling.words_per_row();
      prefetch_for_block(walk.plan.words + row * words + min(4 * lane_index(), words - 1));
      const CutTile cut = walk.plan.cuts[row];
      task_ = {place.batch, place.first_head, cut.first, {.queries = cut.count}};
    } else {
      const u32 splits = kShape.may_split ? schedule.splits : 1;
      const Place place = schedule.place(ticket / splits, schedule.query_tiles, heads_per_stream);
      others_to_pass_ = ticket % splits;
      task_ = {place.batch, place.first_head, walk.tile_at(place) * kShape.tile_queries,
               others_to_pass_};
    }
    members_left_ = schedule.member_batches * (interleaves() ? 1 : schedule.member_heads);
    if (interleaves()) task_.first_head += schedule.member_heads - 1;  // As after any step's turns.
    begin_row();
  }

  // A task list has entries that stand for nothing.
  FOVEATE_INLINE bool exists() const { return !kShape.may_have_list || listed_splits_ > 0; }

  // With the batch and head of the latest step.
  FOVEATE_INLINE const Task& task() const { return task_; }

  // kStop follows the last. A task without tiles takes one step past the last key, which yields its
  // zeros.
  FOVEATE_INLINE Move next() {
    const Schedule& schedule = walk_.schedule;
    const auto read_word = [&](int index) {
      return walk_.plan.word(task_.batch, task_.first_head, packed_heads(), query_tile(), index);
    };
    const int first = first_;
    first_ = 0;
    for (;;) {
      while (kShape.may_interleave && heads_left_ > 0) {
        --heads_left_, ++task_.first_head;
        if (is_own_step()) return {{first | shared_.flags}, shared_.start};
      }
      const auto runs = tiles_.next(read_word, TileColumns::kRuns, kShape.run_keys, schedule.keys);
      if (!runs.any) {
        if (!kShape.has_members || --members_left_ <= 0) {
          return {{first != 0 ? first | Step::kEvaluateMask : Step::kStop}, schedule.keys};
        }
        if (interleaves()) {
          ++task_.batch;
        } else if (++task_.first_head % schedule.member_heads == 0) {
          task_.first_head -= schedule.member_heads, ++task_.batch;
        }
        begin_row();
        continue;
      }
      int masking = runs.partial || runs.ragged ? Step::kEvaluateMask : 0;
      if (const int stored = walk_.stored_bits.tiles_per_row; runs.partial && slot_ < stored) {
        const int row = walk_.plan.tiling.first_row(task_.batch, task_.first_head) + query_tile();
        masking = Step::kStoredBits | (row * stored + slot_++) << Step::kFlagBits;
      }
      if (interleaves()) {
        shared_ = {{masking}, runs.start};
        heads_left_ = schedule.member_heads - 1, task_.first_head -= heads_left_;
      }
      if (is_own_step()) return {{first | masking}, runs.start};
    }
  }

  // Takes the steps after the latest that need no mask and each start a tile earlier, and counts
  // them.
  FOVEATE_INLINE int take_full_steps(u32 latest_start) {
    static_assert(!kShape.in_order);
    const bool split = (kShape.may_split || kShape.may_have_list) && others_to_pass_ > 0;
    if (TileColumns::kRuns > 1 || split) return 0;
    return tiles_.take_full_before(latest_start / kShape.tile_keys);
  }

 private:
  // Splits take the steps in turn.
  FOVEATE_INLINE bool is_own_step() {
    if constexpr (kShape.may_split || kShape.may_have_list) {
      if (others_to_pass_-- > 0) return false;
      others_to_pass_ = (kShape.may_have_list ? listed_splits_ : walk_.schedule.splits) - 1;
    }
    return true;
  }

  FOVEATE_INLINE bool interleaves() const {
    return kShape.may_interleave && walk_.schedule.interleaves;
  }

  FOVEATE_INLINE void begin_row() {
    tiles_ = KeptTiles(walk_.plan.tiling.words_per_row(), kShape.in_order);
    slot_ = 0;
  }

  FOVEATE_INLINE int query_tile() const {
    return kShape.is_cut ? cut_tile_ : static_cast<u32>(task_.first_query) / kShape.tile_queries;
  }
  FOVEATE_INLINE int packed_heads() const {
    return kShape.may_pack ? walk_.schedule.packed_heads : 1;
  }

  const Walk& walk_;
  Task task_;
  KeptTiles tiles_;
  Move shared_;  // By the heads that are left.
  int first_ = Step::kFirstOfTask, heads_left_ = 0;
  int slot_, members_left_, listed_splits_, others_to_pass_, cut_tile_;
};

}  // namespace foveate
