#include <algorithm>
#include <span>

#include "src/cuda/configs.h"
#include "src/cuda/fine_tiles.h"
#include "src/cuda/tensor_maps.h"

namespace foveate::cuda {
namespace {

struct Layout {
  int warpgroups, tile_keys, stages;
  bool query_in_registers;
  int blocks_per_sm;
};

// Best first. A call takes the first that fits its head sizes.
constexpr Layout kForLongQueries[] = {{3, 128, 2, false, 1}, {2, 128, 2, true, 1},
                                      {2, 128, 2, false, 1}, {2, 80, 2, false, 1},
                                      {2, 64, 2, false, 1},  {2, 32, 2, false, 1}};
constexpr Layout kForPatches[] = {
    {2, 128, 2, false, 1}, {2, 64, 2, false, 1}, {2, 32, 2, false, 1}};
// For short queries and small blocks.
constexpr Layout kForFewRows[] = {{1, 64, 2, true, 2},
                                  {1, 64, 2, false, 2},
                                  {1, 64, 3, false, 1},
                                  {1, 64, 2, false, 1},
                                  {1, 32, 2, false, 1}};

ForwardShape shape_for(const Attention& call, Layout layout) {
  const auto cell = static_cast<int>(std::gcd<i64>(call.results.pooled_block, layout.tile_keys));
  const int line =
      layout.warpgroups == 1 || call.pools() ? 0 : line_for(call.grain, call.shape.queries);
  const int run = run_for(call.grain.keys, layout.tile_keys, line > 0 ? 8 : 4);
  return {layout.warpgroups,
          layout.tile_keys,
          layout.stages,
          layout.query_in_registers,
          layout.blocks_per_sm,
          round_up(call.head_size(), 16),
          round_up(call.value_size(), 16),
          tma_can_store(call.results.out),
          call.dropout.has_value(),
          call.pools() ? layout.tile_keys : run,
          call.pools() ? cell : 0,
          line};
}

bool fits(const ForwardShape& shape) {
  constexpr int kRegistersBesideTiles = 32;
  // ptxas wants each single matmul to fit the registers that a thread is launched with.
  return shape.essential_bytes() <= shape.shared_budget() &&
         shape.value_size / 2 + kRegistersBesideTiles <= shape.registers_at_launch() &&
         shape.tile_registers() + kRegistersBesideTiles <= shape.consumer_registers();
}

std::vector<ForwardShape> feasible_shapes(const Attention& call) {
  std::vector<ForwardShape> shapes;
  for (const auto& [warpgroups, blocks] : {std::pair{3, 1}, {2, 1}, {1, 1}, {1, 2}}) {
    for (const int keys : {128, 80, 64, 32}) {
      for (const int stages : {2, 3}) {
        for (const bool in_registers : {true, false}) {
          const ForwardShape shape =
              shape_for(call, {warpgroups, keys, stages, in_registers, blocks});
          if (fits(shape)) shapes.push_back(shape);
        }
      }
    }
  }
  return shapes;
}

ForwardShape shape_named(const Attention& call, const std::string& name) {
  for (const ForwardShape& shape : feasible_shapes(call)) {
    if (name_of(shape) == name) return shape;
  }
  throw unknown_config(call, feasible_kernels(call));
}

std::span<const Layout> preferences(const Attention& call, int multiprocessors) {
  const MaskShape& shape = call.shape;
  if (shape.queries <= kWarpgroupRows) return kForFewRows;
  // Half-size tiles and split keys put idle multiprocessors to work.
  const i64 tasks = shape.batches * shape.heads * ceil_div<i64>(shape.queries, 2 * kWarpgroupRows);
  if (2 * tasks <= multiprocessors) return kForFewRows;
  if (line_for(call.grain, shape.queries) > 0) return kForPatches;
  if (is_fine(call.grain.queries)) return kForFewRows;
  // The tallest tile wastes too much on padding or on blocks that it does not line up with.
  const i64 queries_for_tallest = call.masked() ? 2048 : 384;
  if (shape.queries >= queries_for_tallest && call.grain.queries == 0) return kForLongQueries;
  // A narrow query gains less from registers than its copy costs.
  return std::span(kForLongQueries).subspan(call.head_size() <= kSlabColumns ? 2 : 1);
}

}  // namespace

std::string name_of(const ForwardShape& shape) {
  using std::to_string;
  return to_string(shape.tile_queries()) + "x" + to_string(shape.tile_keys) + "-s" +
         to_string(shape.stages) + (shape.query_in_registers ? "-regs" : "-smem") +
         (shape.blocks_per_sm > 1 ? "-b" + to_string(shape.blocks_per_sm) : "");
}

std::vector<std::string> feasible_kernels(const Attention& call) {
  std::vector<std::string> names;
  for (const ForwardShape& shape : feasible_shapes(call)) names.push_back(name_of(shape));
  return names;
}

std::vector<ForwardShape> shapes_to_try(const Attention& call, const tune::Config& config,
                                        int multiprocessors) {
  std::vector<ForwardShape> shapes;
  if (config.kernel.empty()) {
    for (const Layout layout :
         config.splits > 1 ? kForFewRows : preferences(call, multiprocessors)) {
      if (const ForwardShape shape = shape_for(call, layout); fits(shape)) shapes.push_back(shape);
    }
  } else {
    shapes = {shape_named(call, config.kernel)};
  }
  if (config.splits > 1 && (!shapes.front().packs_and_splits() || call.pools())) {
    throw ValueError(
        concat("splits is ", config.splits, " but must be 1 unless the tile has 64 queries"));
  }
  return shapes;
}

tune::Alternatives alternatives_to(const tune::Config& config, const Attention& call,
                                   int multiprocessors) {
  constexpr int kFewestKeys = 64;
  const bool few_rows = preferences(call, multiprocessors).front().warpgroups == 1;
  tune::Alternatives others;
  for (const ForwardShape& shape : feasible_shapes(call)) {
    const bool alone = shape.warpgroups * shape.blocks_per_sm == 1;
    const bool mostly_padding = shape.tile_queries() - kWarpgroupRows >= call.shape.queries;
    if (mostly_padding) continue;
    const bool small = shape.tile_keys < kFewestKeys || (alone && !few_rows);
    (small ? others.smaller : others.kernels).push_back(name_of(shape));
  }
  if (config.kernel.empty()) return others;
  const ForwardShape shape = shape_named(call, config.kernel);
  if (call.masked()) others.knobs.group = {1, 4, 16};
  if (call.pools()) return others;  // Each thread block has scratch of its own.
  others.knobs.tiles = {1, 4};
  if (!shape.trades_registers()) others.knobs.max_registers = {168};
  // More would only cost scratch.
  const i64 tasks = ceil_div<i64>(call.rows(), kWarpgroupRows);
  for (int splits = 1; shape.packs_and_splits() && splits * tasks <= 16 * i64{multiprocessors} &&
                       splits <= std::min<i64>(call.shape.keys / shape.tile_keys, 256);
       splits += std::max(1, splits / 2)) {
    others.knobs.splits.push_back(splits);
  }
  return others;
}

}  // namespace foveate::cuda
