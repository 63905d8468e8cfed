#include "src/cuda/planner.h"

#include <limits>
#include <utility>

#include "foveate/error.h"
#include "src/plan/tiling.h"

namespace foveate::cuda {

Planner::Planner(const BoundFunction& mask, const Tiling& tiling, bool ordered)
    : mask_(mask), tiling_(tiling), ordered_(ordered) {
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
  order_at_ = reserve(ordered ? tiling.rows() * sizeof(int) : 0);
  kept_tiles_at_ = reserve(tiling.rows() * sizeof(int));
  row_bounds_at_ = reserve(tiling.rows() * bounds_bytes(mask.program->stages.row));
  column_bounds_at_ = reserve(columns * bounds_bytes(mask.program->stages.column));
}

std::string Planner::key() const {
  std::string key;
  append_bytes(key, &mask_.program->id);
  append_bytes(key, &tiling_);
  append_bytes(key, &ordered_);
  append_bytes(key, mask_.words.data(), mask_.words.size());
  return key;
}

Plan Planner::plan_in(std::byte* memory) const {
  return {tiling_, reinterpret_cast<TileWord*>(memory),
          ordered_ ? reinterpret_cast<int*>(memory + order_at_) : nullptr};
}

void Planner::build(const Target& target, const jit::Stream& stream, std::byte* memory) const {
  constexpr i64 kWarps = kPlannerThreads / 32;
  const auto module = planner_module(target, *mask_.program);
  const PlannerParams params{plan_in(memory), reinterpret_cast<int*>(memory + kept_tiles_at_),
                             memory + row_bounds_at_, memory + column_bounds_at_};
  const i64 lines = tiling_.rows() + tiling_.slices() * tiling_.key_tiles;
  stream.launch(module->bound, ceil_div(lines, kWarps), &params, mask_.words.data());
  stream.launch(module->classify, tiling_.rows(), &params, mask_.words.data());
  if (ordered_) {
    stream.launch(module->order, tiling_.slices() * ceil_div(tiling_.query_tiles, kPlannerThreads), &params);
  }
}

}  // namespace foveate::cuda
