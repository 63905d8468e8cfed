#include "src/plan/work.h"

#include <algorithm>
#include <limits>

#include "foveate/error.h"

namespace foveate {

BlockMaxima Attention::block_maxima() const {
  const auto blocks = [&](i64 length) {
    return static_cast<int>(ceil_div(length, results.pooled_block));
  };
  return {reinterpret_cast<u32*>(results.block_maxima), static_cast<int>(results.pooled_block),
          blocks(shape.queries), blocks(shape.keys)};
}

i64 Attention::count_blocks() const {
  const BlockMaxima maxima = block_maxima();
  return shape.batches * shape.heads * maxima.query_blocks * maxima.key_blocks;
}

int choose_splits(i64 tasks, i64 key_tiles, int workers) {
  constexpr i64 kStepsPerTask = 1, kStepsToCombine = 3;
  constexpr double kWorthwhile = 0.95;
  int best = 1;
  double least = 0;
  for (int splits = 1; splits <= std::min<i64>(key_tiles, 4 * workers / tasks); ++splits) {
    const i64 waves = ceil_div<i64>(tasks * splits, workers);
    const auto steps =
        static_cast<double>(waves * (ceil_div<i64>(key_tiles, splits) + kStepsPerTask) +
                            (splits > 1 ? kStepsToCombine : 0));
    if (splits == 1 || steps < kWorthwhile * least) best = splits, least = steps;
  }
  return best;
}

namespace {

// Tasks run in groups of streams whose keys and values stay in the cache, longest first. Only the
// last group decides how evenly the launch ends, so it alone may be large.
void group_streams(const Attention& call, i64 key_heads, i64 streams_each, int workers,
                   i64 cache_bytes, i64 wished, Schedule& schedule) {
  const i64 members = i64{schedule.member_batches} * schedule.member_heads;
  const i64 bytes =
      std::max<i64>(1, members * schedule.keys * (call.head_size() + call.value_size()) * 2);
  // Without a mask all tasks are equal, and only the cache matters.
  const auto fitting = [&](i64 room) {
    return call.masked() ? std::clamp<i64>(room / bytes, 1, key_heads) : 1;
  };
  const i64 two_waves = ceil_div(i64{2} * workers, streams_each * schedule.query_tiles);
  const i64 last = std::min(two_waves, fitting(cache_bytes * 2 / 3));
  schedule.streams_per_group = static_cast<int>(
      (wished > 0 ? std::min(wished, key_heads) : fitting(cache_bytes / 6)) * streams_each);
  schedule.last_group = static_cast<int>((key_heads - last) * streams_each);
}

Schedule numbered(const Attention& call, MaskShape shape, RowOrder order) {
  Schedule schedule{};
  schedule.batches = static_cast<int>(shape.batches);
  schedule.heads = static_cast<int>(shape.heads);
  schedule.queries = static_cast<int>(shape.queries);
  schedule.keys = static_cast<int>(shape.keys);
  schedule.heads_per_key_head = call.heads_per_key_head();
  schedule.packed_heads = schedule.member_batches = schedule.member_heads = schedule.splits = 1;
  schedule.packed_queries = order.tile_rows, schedule.tail_splits = 1;
  schedule.query_tiles = order.count_tiles(schedule.queries);
  return schedule;
}

u32 count_tasks(const Schedule& schedule, int cluster = 1) {
  const i64 tasks = count_streams(schedule) * schedule.ranks() * schedule.splits * cluster;
  if (tasks > std::numeric_limits<int>::max()) {
    throw ValueError(
        concat("this call has ", tasks, " tiles of rows but must have fewer than 2^31"));
  }
  return static_cast<u32>(tasks);
}

}  // namespace

ValueError unknown_config(const Attention& call, const std::vector<std::string>& known) {
  return ValueError(concat(R"(kernel_options["config"] is ")", call.config,
                           "\" but for this call must be one of: ", join(known, ", ")));
}

int packable_heads(const Attention& call, int rows) {
  const int group = call.pools() ? 1 : call.heads_per_key_head();
  int heads = static_cast<int>(std::clamp<i64>(rows / call.shape.queries, 1, group));
  while (group % heads != 0) --heads;
  return heads;
}

Schedule schedule_tasks(const Attention& call, const ForwardShape& tile, int workers,
                        i64 cache_bytes, ScheduleWishes wishes) {
  Schedule schedule = numbered(call, call.shape, tile.order());
  schedule.query_tiles = ceil_div(schedule.query_tiles, tile.cluster);
  if (tile.packs_and_splits() && !call.pools()) {
    schedule.packed_heads = packable_heads(call, tile.tile_queries());
    if (schedule.packed_heads > 1) schedule.packed_queries = schedule.queries;
    if (call.batch_invariant) wishes.splits = 1;
    schedule.splits = wishes.splits > 0
                          ? wishes.splits
                          : choose_splits(count_tasks(schedule),
                                          ceil_div<i64>(call.shape.keys, tile.tile_keys), workers);
  }
  schedule.tasks = count_tasks(schedule, tile.cluster);
  group_streams(call, call.shape.batches * call.key.sizes[1],
                schedule.heads_per_key_head / schedule.packed_heads, workers, cache_bytes,
                wishes.key_heads_per_group, schedule);
  return schedule;
}

int workers_per_stream(const Schedule& schedule, int workers) {
  return static_cast<int>(
      std::max<i64>(1, workers / (count_streams(schedule) - schedule.last_group)));
}

PassSchedule schedule_pass(const Attention& call, const Backward& backward,
                           const BackwardShape& tile, int workers, i64 cache_bytes,
                           ScheduleWishes wishes) {
  Schedule schedule = numbered(call, backward.side(tile.by_key()).shape, tile.order());
  if (tile.by_key()) {
    schedule.batches = static_cast<int>(backward.d_key.sizes[0]);
    schedule.member_batches = static_cast<int>(call.shape.batches) / schedule.batches;
    schedule.member_heads = schedule.heads_per_key_head;
  }
  group_streams(call, schedule.batches * call.key.sizes[1],
                schedule.heads_per_key_head / schedule.member_heads, workers, cache_bytes,
                wishes.key_heads_per_group, schedule);

  // Scratch holds this many parts for each worker, whatever the lengths.
  constexpr i64 kPartsPerWorker = 2;
  const i64 room = kPartsPerWorker * workers / count_streams(schedule);
  const i64 most_pieces = std::min<i64>(
      kMostPieces, i64{schedule.member_batches} * schedule.member_heads *
                       ceil_div(schedule.keys, tile.tile_columns) / kLeastStepsInPiece);
  schedule.tasks = schedule.whole_tasks = count_tasks(schedule);
  if (wishes.splits == 1) return {schedule, "its configuration says so"};
  if (most_pieces < 2) return {schedule, "no tile has enough work"};
  if (!call.masked()) {
    const u32 tail = schedule.tasks % workers;
    if (tail == 0 || workers / tail < 2) {
      return {schedule, "all tiles have the same work, and their last wave is over half full"};
    }
    schedule.tail_splits = static_cast<int>(std::min<i64>(most_pieces, workers / tail));
    schedule.whole_tasks -= tail;
    schedule.tasks = schedule.whole_tasks + tail * schedule.tail_splits;
    return {schedule, nullptr};
  }
  if (room < 2 * kPartsPerWorker) {
    return {schedule, "scratch has no room for the partial sums of so many batches and heads"};
  }
  schedule.parts = static_cast<int>(std::min(room, most_pieces * schedule.query_tiles));
  schedule.tasks = schedule.whole_tasks = count_tasks(schedule);
  return {schedule, nullptr};
}

}  // namespace foveate
