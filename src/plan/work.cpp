#include "src/plan/work.h"

#include <algorithm>
#include <limits>

#include "foveate/error.h"

namespace foveate {
namespace {

// The fewest splits that come close to the shortest time, counted in steps.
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

// Tasks run in groups of streams whose keys and values stay in the cache, longest first. Only the
// last group decides how evenly the launch ends, so it alone may be large.
void group_streams(const Attention& call, int workers, i64 cache_bytes, Schedule& schedule) {
  const i64 key_heads = call.shape.batches * call.key.sizes[1];
  const i64 streams_each = schedule.heads_per_key_head / schedule.packed_heads;
  const i64 bytes = std::max<i64>(1, call.shape.keys * (call.head_size() + call.value_size()) * 2);
  // Without a mask all tasks are equal, and only the cache matters.
  const auto fitting = [&](i64 room) {
    return call.masked ? std::clamp<i64>(room / bytes, 1, key_heads) : 1;
  };
  const i64 two_waves = ceil_div(i64{2} * workers, streams_each * schedule.query_tiles);
  const i64 last = std::min(two_waves, fitting(cache_bytes * 2 / 3));
  schedule.streams_per_group = static_cast<int>(fitting(cache_bytes / 6) * streams_each);
  schedule.last_group = static_cast<int>((key_heads - last) * streams_each);
}

}  // namespace

ValueError unknown_config(const Attention& call, const std::vector<std::string>& known) {
  return ValueError(concat(R"(kernel_options["config"] is ")", call.config,
                           "\" but for this call must be one of: ", join(known, ", ")));
}

int packable_heads(const Attention& call, int rows) {
  const int group = call.heads_per_key_head();
  int heads = static_cast<int>(std::clamp<i64>(rows / call.shape.queries, 1, group));
  while (group % heads != 0) --heads;
  return heads;
}

Schedule schedule_tasks(const Attention& call, const ForwardShape& tile, int workers,
                        i64 cache_bytes) {
  const MaskShape& shape = call.shape;
  Schedule schedule{};
  schedule.batches = static_cast<int>(shape.batches);
  schedule.heads = static_cast<int>(shape.heads);
  schedule.queries = static_cast<int>(shape.queries);
  schedule.keys = static_cast<int>(shape.keys);
  schedule.heads_per_key_head = call.heads_per_key_head();
  schedule.packed_heads = tile.packs_and_splits() ? packable_heads(call, tile.tile_queries()) : 1;
  schedule.packed_queries = schedule.packed_heads > 1 ? schedule.queries : tile.tile_queries();
  schedule.query_tiles = ceil_div(schedule.queries, tile.tile_queries());

  const i64 tasks = shape.batches * (shape.heads / schedule.packed_heads) * schedule.query_tiles;
  if (tasks > std::numeric_limits<int>::max()) {
    throw ValueError(concat("query has ", tasks, " tiles of rows but must have fewer than 2^31"));
  }
  const i64 key_tiles = ceil_div<i64>(shape.keys, tile.tile_keys);
  schedule.splits = tile.packs_and_splits() ? choose_splits(tasks, key_tiles, workers) : 1;
  schedule.tasks = static_cast<u32>(tasks * schedule.splits);
  group_streams(call, workers, cache_bytes, schedule);
  return schedule;
}

}  // namespace foveate
