// A walk whose task is one tile. Its steps are the members, batches and heads, that keep the tile.
#pragma once

#include "kernels/walk/task_walk.cuh"

namespace foveate {

template <WalkShape kShape>
class MemberWalk {
 public:
  using Move = typename TaskWalk<kShape>::Move;

  // The tasks that run side by side have the same members, whose rows then stay in L2.
  FOVEATE_INLINE MemberWalk(const Walk& walk, u32 ticket) : walk_(walk) {
    const Schedule& schedule = walk.schedule;
    const auto take = [&](u32 count) {
      const u32 digit = ticket % count;
      ticket /= count;
      return static_cast<int>(digit);
    };
    key_tile_ = take(walk.plan.tiling.key_tiles);
    next_.first_query = take(schedule.query_tiles) * kShape.tile_queries;
    next_.first_head = take(schedule.heads / schedule.member_heads);
    next_.batch = take(schedule.batches);
    next_.split = Task::kWhole;
    member_ = ticket;
    find_member();
    task_ = next_;
  }

  FOVEATE_INLINE bool exists() const { return !is_past_the_end(); }
  FOVEATE_INLINE const Task& task() const { return task_; }

  FOVEATE_INLINE Move next() {
    if (is_past_the_end()) return {{Step::kStop}, 0};
    const Move move{{flags_}, static_cast<int>(key_tile_ * kShape.tile_keys)};
    task_ = next_, flags_ = 0;
    member_ += walk_.schedule.splits;
    find_member();
    return move;
  }

 private:
  FOVEATE_INLINE bool is_past_the_end() const {
    return member_ >= walk_.schedule.member_batches * walk_.schedule.member_heads;
  }

  // An axis is either shared by the members, or has none.
  FOVEATE_INLINE void find_member() {
    const Schedule& schedule = walk_.schedule;
    for (; !is_past_the_end(); member_ += schedule.splits) {
      if (schedule.member_batches > 1) next_.batch = member_ / schedule.member_heads;
      if (schedule.member_heads > 1) next_.first_head = member_ % schedule.member_heads;
      const TileWord word = walk_.plan.word(
          next_.batch, next_.first_head, 1,
          static_cast<u32>(next_.first_query) / kShape.tile_queries, key_tile_ / kTilesPerWord);
      const u32 bit = 1U << key_tile_ % kTilesPerWord;
      const bool ragged = walk_.plan.tiling.keys_in(key_tile_) < kShape.tile_keys;
      if ((word.kept & bit) == 0) continue;
      if ((word.full & bit) == 0 || ragged) flags_ |= Step::kEvaluateMask;
      return;
    }
  }

  const Walk& walk_;
  Task task_, next_;
  u32 key_tile_, member_;
  int flags_ = Step::kFirstOfTask;
};

}  // namespace foveate
