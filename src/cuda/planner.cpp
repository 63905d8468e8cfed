#include "src/cuda/planner.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "foveate/error.h"
#include "src/expr/matches.h"
#include "src/plan/tiling.h"

namespace foveate::cuda {

Planner::Planner(const BoundFunction& mask, const Tiling& tiling, const MaskBits& bits,
                 bool transposed)
    : mask_(mask), tiling_(tiling), bits_(bits), transposed_(transposed) {
  const i64 columns = tiling.slices() * tiling.key_tiles;
  if (tiling.rows() + columns > std::numeric_limits<int>::max()) {
    throw ValueError(concat("the mask has ", tiling.rows() + columns,
                            " rows and columns of tiles but must have fewer than 2^31"));
  }
  const auto reserve = [&](std::size_t bytes) {
    return std::exchange(bytes_, bytes_ + round_up<std::size_t>(bytes, kBytesPerBound));
  };
  const auto bounds_bytes = [](const Stage& stage) {
    return std::max<std::size_t>(stage.outputs.size(), 1) * kBytesPerBound;
  };
  reserve(word_count(tiling) * sizeof(TileWord));
  kept_tiles_at_ = reserve(tiling.rows() * sizeof(int));
  row_bounds_at_ = reserve(tiling.rows() * bounds_bytes(mask.program->stages.row));
  column_bounds_at_ = reserve(columns * bounds_bytes(mask.program->stages.column));
  word_bounds_at_ =
      reserve(tiling.slices() * tiling.words_per_row() * bounds_bytes(mask.program->stages.column));
  // Zeroing the tables takes a launch, which only a long call can hide.
  matches_ = match_tables(*mask.program, tiling, i64{1} << 31);
  matches_at_ = reserve(matches_.count(tiling) * sizeof(MatchTables::Entry));
}

std::string Planner::key() const {
  std::string key;
  append_bytes(key, &mask_.program->id);
  append_bytes(key, &tiling_);
  append_bytes(key, mask_.words.data(), mask_.words.size());
  return key;
}

Plan Planner::plan_in(std::byte* memory) const {
  return {tiling_, reinterpret_cast<TileWord*>(memory), nullptr, false,
          reinterpret_cast<int*>(memory + kept_tiles_at_)};
}

PlannerParams Planner::params_in(std::byte* memory) const {
  // A coarser level gains nothing if one block covers a row at once, or a table must be read whole.
  const Program& program = *mask_.program;
  const bool reads_table = std::ranges::any_of(
      program.stages.element, [&](int index) { return program.graph[index].op == Op::kLoad; });
  std::byte* word_bounds =
      tiling_.key_tiles > kPlannerThreads && !reads_table ? memory + word_bounds_at_ : nullptr;
  MatchTables matches = matches_;
  matches.entries = reinterpret_cast<MatchTables::Entry*>(memory + matches_at_);
  return {plan_in(memory),
          memory + row_bounds_at_,
          memory + column_bounds_at_,
          word_bounds,
          matches,
          bits_,
          transposed_,
          {},
          1,
          0,
          0};
}

void Planner::build(const Queue& queue, std::byte* memory, const u32* needed) const {
  PlannerParams params = params_in(memory);
  params.needed = needed;
  classify(queue, params);
}

void Planner::write_bits(const Queue& queue, const MaskBits& bits) const {
  PlannerParams params = params_in(queue.allocate<std::byte>(bytes_));
  params.plan.words = bits.plan.words;
  queue.stream.zero(bits.used, sizeof *bits.used);
  classify(queue, params);
  queue.stream.launch(planner_module(queue.target, *mask_.program)->remember, word_count(tiling_),
                      &bits, mask_.words.data());
}

void Planner::classify(const Queue& queue, const PlannerParams& params) const {
  constexpr i64 kWarps = kPlannerThreads / 32;
  const auto module = planner_module(queue.target, *mask_.program);
  const i64 lines = tiling_.rows() + tiling_.slices() * tiling_.key_tiles;
  if (matches_.terms > 0) {
    queue.stream.zero(params.matches.entries, matches_.count(tiling_) * sizeof(MatchTables::Entry));
  }
  queue.stream.launch(module->bound, ceil_div(lines, kWarps), &params, mask_.words.data());
  if (params.word_bounds != nullptr) {
    queue.stream.launch(module->coarsen,
                        ceil_div(tiling_.slices() * tiling_.words_per_row(), kWarps), &params);
  }
  queue.stream.launch(module->classify, tiling_.rows(), &params, mask_.words.data());
}

std::pair<Plan, StoredBits> Planner::refine(const Queue& queue, std::byte* memory, bool store_bits,
                                            int runs_per_step) const {
  constexpr i64 kMostWords = (15 << 20) / sizeof(u32);
  constexpr i64 kBlocksPerMultiprocessor = 8;
  PlannerParams params = params_in(memory);
  const i64 rows = tiling_.rows(),
            words_per_slot = rows * tiling_.tile_queries * StoredBits::kWordsPerQuery;
  const i64 slots = store_bits ? std::min<i64>(ceil_div(tiling_.key_tiles, runs_per_step),
                                               kMostWords / words_per_slot)
                               : 0;
  u32* scratch = queue.allocate<u32>(slots * words_per_slot + rows);
  params.stored_bits = {scratch, static_cast<int>(slots)};
  params.runs_per_step = runs_per_step;
  params.plan.order = reinterpret_cast<int*>(scratch + slots * words_per_slot);
  params.ordering_blocks =
      static_cast<int>(tiling_.slices() * ceil_div(tiling_.query_tiles, kPlannerThreads));
  params.blocks_per_row = static_cast<int>(
      std::min(slots, ceil_div(kBlocksPerMultiprocessor * queue.target.multiprocessors, rows)));
  queue.stream.launch(planner_module(queue.target, *mask_.program)->refine,
                      params.ordering_blocks + rows * params.blocks_per_row, &params,
                      mask_.words.data());
  return {params.plan, params.stored_bits};
}

}  // namespace foveate::cuda
