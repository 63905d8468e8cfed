#include "src/plan/work.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "foveate/error.h"
#include "src/common/dtype.h"
#include "src/common/text.h"

namespace foveate {
namespace {

// Of an Attention, or of a side of its backward pass.
template <class Functions>
Programs programs_of(const Functions& functions) {
  const auto of = [](const BoundFunction& bound) {
    return ProgramRef{bound.program, bound.program->id};
  };
  return {of(functions.mask),
          of(functions.score),
          functions.dropout ? of(*functions.dropout) : ProgramRef{},
          functions.mask.varies,
          (functions.mask.varies & kOnHead) != 0 ? functions.mask.analysis->heads_alike : 0,
          !functions.mask.always_true,
          (functions.mask.varies & kOnMemory) != 0 && functions.mask.snapshot == 0};
}

}  // namespace

AttentionProblem Attention::problem() const {
  const auto& read = score.program->pair_read;
  return {.shape = shape,
          .programs = programs_of(*this),
          .grain = grain,
          .band = is_long(shape) && !is_varlen() ? sample_mask().band : std::nullopt,
          .dtype = query.dtype,
          .head_size = head_size(),
          .value_size = value_size(),
          .page_size = page_size(),
          .key_heads = key.sizes[1],
          .requests = query.sizes[0],
          .pooled_block = pools() ? results.pooled_block : 0,
          .bias_bytes = bias ? size_of(bias->dtype) : 0,
          .bias_varies = bias && read ? read->slice_varies : Dependence{},
          .varlen = is_varlen(),
          .plain_score = score.is_plain_score(),
          .has_mask_bits = mask_bits.given(),
          .has_ends = ends.any(),
          .may_hide_pages = paged_keys.may_be_hidden,
          .batch_invariant = batch_invariant,
          .e4m3_keys = has_e4m3_keys(),
          .tangents = tangents != nullptr,
          .in_step = paged_keys.step != nullptr,
          .config = config};
}

GradientProblem Backward::problem(const Attention& call) const {
  const auto& read = by_key.score.program->pair_read;
  return {call.problem(),          programs_of(by_query),
          programs_of(by_key),     d_key.sizes[0],
          captured_count,          !plain_score,
          deterministic,           partial_keys.adds,
          partial_keys.has_sums(), call.bias && read && read->derivative >= 0};
}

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
  // What a task's start and end, and the launch that combines the splits, take.
  constexpr i64 kStepsPerTask = 1, kStepsToCombine = 3;
  // More splits cost scratch, so they must gain this much, and stay within this many waves.
  constexpr double kWorthwhile = 0.95;
  constexpr i64 kMostWaves = 4;
  int best = 1;
  double least = 0;
  for (int splits = 1; splits <= std::min<i64>(key_tiles, kMostWaves * workers / tasks); ++splits) {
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
void group_streams(const AttentionProblem& problem, i64 key_heads, i64 streams_each, int workers,
                   i64 cache_bytes, i64 wished, Schedule& schedule, bool relays = false) {
  const i64 members = i64{schedule.member_batches} * schedule.member_heads;
  const i64 bytes =
      std::max<i64>(1, members * schedule.keys * (problem.head_size + problem.value_size) * 2);
  // Without a mask all tasks are equal, and only the cache matters. But a stream's tasks would
  // start together, and wait for each other in a relay.
  const auto fitting = [&](i64 room) {
    return problem.masked() || relays ? std::clamp<i64>(room / bytes, 1, key_heads) : 1;
  };
  // A group runs beside the end of the one before, and beside the queries and results.
  const i64 room_for_group = cache_bytes / 6, room_for_last = cache_bytes * 2 / 3;
  const i64 two_waves = ceil_div(i64{2} * workers, streams_each * schedule.query_tiles);
  const i64 last = std::min(two_waves, fitting(room_for_last));
  schedule.streams_per_group = static_cast<int>(
      (wished > 0 ? std::min(wished, key_heads) : fitting(room_for_group)) * streams_each);
  schedule.last_group = static_cast<int>((key_heads - last) * streams_each);
  if (problem.bias_bytes > 0 && (problem.bias_varies & kOnBatch) == 0) {
    const double bias_bytes = static_cast<double>(problem.shape.heads * problem.shape.queries) *
                              static_cast<double>(problem.shape.keys * problem.bias_bytes);
    // A round's heads must follow each other.
    schedule.by_head =
        bias_bytes > static_cast<double>(room_for_group) && schedule.round.after == 0;
  }
}

Schedule numbered(const AttentionProblem& problem, MaskShape shape, RowOrder order) {
  Schedule schedule{};
  schedule.batches = static_cast<int>(shape.batches);
  schedule.heads = static_cast<int>(shape.heads);
  schedule.queries = static_cast<int>(shape.queries);
  schedule.keys = static_cast<int>(shape.keys);
  schedule.heads_per_key_head = problem.heads_per_key_head();
  schedule.packed_heads = schedule.member_batches = schedule.member_heads = schedule.splits = 1;
  schedule.packed_queries = order.tile_rows, schedule.tail_splits = 1;
  schedule.query_tiles = order.count_tiles(schedule.queries);
  return schedule;
}

u32 count_tasks(const Schedule& schedule, i64 for_each_tile = 1) {
  const i64 tasks = count_streams(schedule) * schedule.ranks() * schedule.splits * for_each_tile;
  if (tasks > std::numeric_limits<int>::max()) {
    throw ValueError(
        concat("this call has ", tasks, " tiles of rows but must have fewer than 2^31"));
  }
  return static_cast<u32>(tasks);
}

}  // namespace

ValueError unknown_config(const std::string& config, const std::vector<std::string>& known) {
  return ValueError(concat(R"(kernel_options["config"] is ")", config,
                           "\" but for this call must be one of: ", join(known, ", ")));
}

bool is_long_and_even(const AttentionProblem& problem) {
  const auto [batches, heads, queries, keys] = problem.shape;
  return problem.is_long() &&
         (!problem.masked() || (4 * queries <= keys && 4 * problem.band.value_or(0) >= 3 * keys));
}

int packable_heads(const AttentionProblem& problem, int rows) {
  const int group = problem.pools() || problem.bias_bytes > 0 ? 1 : problem.heads_per_key_head();
  int heads = static_cast<int>(std::clamp<i64>(rows / problem.shape.queries, 1, group));
  while (group % heads != 0) --heads;
  return heads;
}

Schedule schedule_tasks(const AttentionProblem& problem, const ForwardShape& tile, int workers,
                        i64 cache_bytes, ScheduleWishes wishes) {
  Schedule schedule = numbered(problem, problem.shape, tile.order());
  schedule.query_tiles = ceil_div(schedule.query_tiles, tile.cluster);
  schedule.packed_heads = tile.is_low() ? packable_heads(problem, tile.tile_rows()) : tile.heads;
  if (tile.is_low() && schedule.packed_heads > 1) schedule.packed_queries = schedule.queries;
  if (tile.may_split() && problem.may_split() && !problem.batch_invariant) {
    // A tall tile's splits leave so much more to combine that only this many steps count as one.
    constexpr int kStepsForOne = 4;
    const i64 keys_for_one = i64{tile.tile_keys} * (tile.is_low() ? 1 : kStepsForOne);
    const bool by_rule = tile.is_low() || is_long_and_even(problem);
    schedule.splits = wishes.splits > 0 || !by_rule
                          ? std::max(wishes.splits, 1)
                          : choose_splits(count_tasks(schedule),
                                          ceil_div(problem.shape.keys, keys_for_one), workers);
  }
  schedule.tasks = count_tasks(schedule, tile.cluster);
  group_streams(problem, problem.shape.batches * problem.key_heads,
                schedule.heads_per_key_head / schedule.packed_heads, workers, cache_bytes,
                wishes.key_heads_per_group, schedule);
  return schedule;
}

Schedule schedule_bias(const GradientProblem& problem, const BackwardShape& tile, int workers) {
  Schedule schedule = numbered(problem, problem.shape_by(true), tile.order());
  const Dependence varies = problem.bias_varies;
  if ((varies & kOnBatch) == 0) std::swap(schedule.batches, schedule.member_batches);
  if ((varies & kOnHead) == 0) schedule.member_heads = schedule.heads;
  const int column_tiles = ceil_div(schedule.keys, tile.tile_columns);
  schedule.splits = choose_splits(count_tasks(schedule, column_tiles),
                                  i64{schedule.member_batches} * schedule.member_heads, workers);
  schedule.tasks = schedule.whole_tasks = count_tasks(schedule, column_tiles);
  return schedule;
}

StoredScores stored_scores_of(const GradientProblem& problem, const BackwardShape& tile) {
  return {
      nullptr, 0,
      static_cast<u32>(round_up<i64>(problem.shape.keys, tile.tile_rows()) / StoredScores::kKeys),
      static_cast<u32>(ceil_div<i64>(problem.shape.queries, kWarpRows))};
}

i64 streams_per_round(const GradientProblem& problem, const BackwardShape& tile) {
  const auto [batches, heads, queries, keys] = problem.shape;
  const i64 streams = batches * problem.key_heads, members = problem.heads_per_key_head();
  const i64 inputs =
      streams * (members * queries + keys) * (problem.head_size + problem.value_size) * 2;
  const i64 head_bytes = stored_scores_of(problem, tile).bytes_of_head();
  const i64 most = head_bytes == 0 ? 0 : inputs / members / head_bytes;
  return most == 0 ? 0 : ceil_div(streams, ceil_div(streams, most));
}

Schedule schedule_from_scores(const GradientProblem& problem, const BackwardShape& tile,
                              int workers, i64 cache_bytes) {
  Schedule schedule = numbered(problem, problem.shape, {FromScoresShape::kQueries, 0});
  const i64 key_heads = streams_per_round(problem, tile);
  schedule.round.after = count_streams(schedule) - key_heads * schedule.heads_per_key_head;
  group_streams(problem, key_heads, schedule.heads_per_key_head, workers, cache_bytes, 0, schedule);
  schedule.tasks = schedule.whole_tasks = count_tasks(schedule);
  return schedule;
}

Schedule in_round(Schedule first, i64 round) {
  first.round.before = round * count_streams(first);
  first.round.after -= first.round.before;
  if (first.round.after >= 0) return first;
  const i64 missing = -std::exchange(first.round.after, 0);
  first.last_group = static_cast<int>(std::max<i64>(first.last_group - missing, 0));
  first.tasks = first.whole_tasks = count_tasks(first);
  return first;
}

int workers_per_stream(const Schedule& schedule, int workers) {
  return static_cast<int>(
      std::max<i64>(1, workers / (count_streams(schedule) - schedule.last_group)));
}

PassSchedule schedule_pass(const GradientProblem& problem, const BackwardShape& tile, int workers,
                           i64 cache_bytes, ScheduleWishes wishes) {
  Schedule schedule = numbered(problem, problem.shape_by(tile.by_key()), tile.order());
  if (tile.by_key()) {
    schedule.batches = static_cast<int>(problem.key_batches);
    schedule.member_batches = static_cast<int>(problem.shape.batches) / schedule.batches;
    schedule.member_heads = schedule.heads_per_key_head;
    // A thread sums a captured tensor's gradient for as long as its head stays the same.
    schedule.interleaves = (problem.by_key.mask_varies & kOnHead) == 0 &&
                           (problem.captured_count == 0 || !tile.makes_d_query());
  }
  i64 key_heads = schedule.batches * problem.key_heads;
  if (tile.stores_scores()) {
    schedule.round.after = key_heads - streams_per_round(problem, tile);
    key_heads -= schedule.round.after;
  }
  group_streams(problem, key_heads, schedule.heads_per_key_head / schedule.member_heads, workers,
                cache_bytes, wishes.key_heads_per_group, schedule, tile.relays);

  // Scratch holds this many parts for each worker, whatever the lengths.
  constexpr i64 kPartsPerWorker = 2;
  const i64 room = kPartsPerWorker * workers / count_streams(schedule);
  const i64 most_pieces = std::min<i64>(
      kMostPieces, i64{schedule.member_batches} * schedule.member_heads *
                       ceil_div(schedule.keys, tile.tile_columns) / kLeastStepsInPiece);
  schedule.tasks = schedule.whole_tasks = count_tasks(schedule);
  if (wishes.splits == 1) return {schedule, "its configuration says so"};
  if (tile.in_order) return {schedule, "its tiles add to the query's gradient in a fixed order"};
  if (most_pieces < 2) return {schedule, "no tile has enough work"};
  if (!problem.masked()) {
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
