#include "src/cuda/query_sums.h"

#include <algorithm>
#include <utility>

namespace foveate::cuda {

QuerySumsLayout::QuerySumsLayout(const BackwardShape& tile, const WalkLayout& walk,
                                 ScratchLayout& scratch) {
  const Schedule& schedule = walk.schedule;
  const i64 streams = count_streams(schedule);
  const i64 strips_in_stream =
      i64{schedule.member_batches} * schedule.member_heads * ceil_div(schedule.keys, kWarpRows);
  const i64 strips = streams * strips_in_stream;
  // Keepers follow the tasks through memory, so those must take it in order.
  const bool has_keepers =
      !tile.warps.portable() && !schedule.by_head && schedule.member_batches == 1;
  i64 streams_ahead = streams;
  if (has_keepers) {
    const int wave = std::max(1, walk.workers / schedule.ranks());
    streams_ahead = std::min<i64>(streams, round_up(wave, schedule.streams_per_group));
  }
  strips_ = static_cast<u32>(strips);
  const i64 batches = ceil_div<i64>(strips, kStripsInBatch);
  ahead_ = static_cast<u32>(
      std::min(strips, round_up<i64>(streams_ahead * strips_in_stream, kStripsInBatch)));
  const bool all_ahead = ahead_ == strips_;
  if (!all_ahead && std::cmp_less_equal(walk.blocks, walk.workers)) {
    finishers_ = walk.blocks * kKeepersPerBlock;
  }

  const std::size_t strip_entries = std::size_t{kWarpRows} * tile.head_size;
  lots_drawn_ = scratch.reserve<u32>(1);
  lots_cleared_ = scratch.reserve<u32>(batches);
  blocks_past_ = scratch.reserve<u32>(batches);
  finished_to_ = scratch.reserve<u32>(finishers_);
  sums_ = scratch.reserve<float>((all_ahead ? strips : batches * kStripsInBatch) * strip_entries);
  zeros_ = {lots_drawn_.offset,
            (sums_.offset - lots_drawn_.offset) / sizeof(float) + ahead_ * strip_entries};
}

QuerySumsTable QuerySumsLayout::table_in(const Scratch& scratch) const {
  return {scratch[sums_],
          strips_,
          ahead_,
          finishers_,
          scratch[lots_drawn_],
          scratch[lots_cleared_],
          scratch[blocks_past_],
          scratch[finished_to_]};
}

}  // namespace foveate::cuda
