#include "src/cuda/planner.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "foveate/error.h"
#include "src/common/text.h"
#include "src/expr/matches.h"
#include "src/plan/tiling.h"

namespace foveate::cuda {

Planner::Planner(const Program& mask, const Tiling& tiling, PlanUse use)
    : tiling_(tiling), use_(use) {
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
  const i64 cuts = tiling.is_cut * tiling.rows();
  cuts_at_ = reserve(cuts * sizeof(CutTile));
  row_bounds_at_ = reserve((tiling.rows() - cuts) * bounds_bytes(mask.stages.row));
  column_bounds_at_ = reserve(columns * bounds_bytes(mask.stages.column));
  word_bounds_at_ =
      reserve(tiling.slices() * tiling.words_per_row() * bounds_bytes(mask.stages.column));
  // Zeroing the tables takes a launch, which only a long call can hide.
  constexpr i64 kPairsWorthMatching = i64{1} << 31;
  matches_ = match_tables(mask, tiling, kPairsWorthMatching);
  matches_at_ = reserve(matches_.count(tiling) * sizeof(MatchTables::Entry));
  // A coarser level gains nothing if one block covers a row at once, or a table must be read whole.
  const bool reads_table = std::ranges::any_of(
      mask.stages.element, [&](int index) { return mask.graph[index].op == Op::kLoad; });
  coarsens_ = tiling.key_tiles > kPlannerThreads && !reads_table;
}

Plan Planner::plan_in(std::byte* memory, StoredBits stored) const {
  u32* order =
      stored.words == nullptr ? nullptr : stored.words + stored.tiles_per_row * words_per_slot();
  return {tiling_,
          reinterpret_cast<TileWord*>(memory),
          reinterpret_cast<int*>(order),
          {},
          reinterpret_cast<int*>(memory + kept_tiles_at_),
          tiling_.is_cut != 0 ? reinterpret_cast<CutTile*>(memory + cuts_at_) : nullptr};
}

PlannerParams Planner::params_in(std::byte* memory, const PlannerInputs& inputs) const {
  MatchTables matches = matches_;
  matches.entries = reinterpret_cast<MatchTables::Entry*>(memory + matches_at_);
  return {plan_in(memory),
          memory + row_bounds_at_,
          memory + column_bounds_at_,
          coarsens_ ? memory + word_bounds_at_ : nullptr,
          matches,
          inputs.bits,
          use_.transposed,
          {},
          1,
          0,
          0,
          inputs.needed,
          use_.upwards,
          use_.has_diagonal};
}

void Planner::build(const Queue& queue, const PlannerInputs& inputs, std::byte* memory) const {
  classify(queue, inputs.mask, params_in(memory, inputs));
}

void Planner::write_bits(const Queue& queue, const BoundFunction& mask,
                         const MaskBits& bits) const {
  PlannerParams params = params_in(queue.allocate<std::byte>(bytes_), {mask});
  params.plan.words = bits.plan.words;
  queue.stream.zero(bits.used, sizeof *bits.used);
  classify(queue, mask, params);
  queue.stream.launch(planner_module(queue.target, *mask.program)->remember, word_count(tiling_),
                      &bits, mask.words.data());
}

void Planner::classify(const Queue& queue, const BoundFunction& mask,
                       const PlannerParams& params) const {
  constexpr i64 kWarps = kPlannerThreads / 32;
  const auto module = planner_module(queue.target, *mask.program);
  const i64 lines =
      (tiling_.is_cut != 0 ? 0 : tiling_.rows()) + tiling_.slices() * tiling_.key_tiles;
  if (matches_.terms > 0) {
    queue.stream.zero(params.matches.entries, matches_.count(tiling_) * sizeof(MatchTables::Entry));
  }
  queue.stream.launch(module->bound,
                      tiling_.slices() * tiling_.stretches() + ceil_div(lines, kWarps), &params,
                      mask.words.data());
  if (params.word_bounds != nullptr) {
    queue.stream.launch(module->coarsen,
                        ceil_div(tiling_.slices() * tiling_.words_per_row(), kWarps), &params);
  }
  queue.stream.launch(module->classify, tiling_.rows(), &params, mask.words.data());
}

int Planner::slots_for_bits(int runs_per_step) const {
  constexpr i64 kMostWords = (15 << 20) / sizeof(u32);
  return static_cast<int>(
      std::min<i64>(ceil_div(tiling_.key_tiles, runs_per_step), kMostWords / words_per_slot()));
}

void Planner::refine(const Queue& queue, const PlannerInputs& inputs, std::byte* memory,
                     StoredBits stored, int runs_per_step) const {
  constexpr i64 kBlocksPerMultiprocessor = 8;
  PlannerParams params = params_in(memory, inputs);
  const i64 rows = tiling_.rows();
  params.stored_bits = stored;
  params.runs_per_step = runs_per_step;
  params.plan = plan_in(memory, stored);
  params.ordering_blocks =
      static_cast<int>(tiling_.slices() * ceil_div(tiling_.query_tiles, kPlannerThreads));
  params.blocks_per_row = static_cast<int>(
      std::min<i64>(stored.tiles_per_row,
                    ceil_div(kBlocksPerMultiprocessor * queue.target.multiprocessors, rows)));
  queue.stream.launch(planner_module(queue.target, *inputs.mask.program)->refine,
                      params.ordering_blocks + rows * params.blocks_per_row, &params,
                      inputs.mask.words.data());
}

}  // namespace foveate::cuda
