#include "src/cuda/configs.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <span>

#include "src/cuda/tensor_maps.h"

namespace foveate::cuda {
namespace {

struct Config {
  int warpgroups, tile_keys, stages;
  bool query_in_registers;
  int blocks_per_sm;
};

// Best first. A call takes the first that fits its head sizes.
constexpr Config kForLongQueries[] = {{3, 128, 2, false, 1}, {2, 128, 2, true, 1},
                                      {2, 128, 2, false, 1}, {2, 80, 2, false, 1},
                                      {2, 64, 2, false, 1},  {2, 32, 2, false, 1}};
constexpr Config kForPatches[] = {
    {2, 128, 2, false, 1}, {2, 64, 2, false, 1}, {2, 32, 2, false, 1}};
// For short queries and small blocks.
constexpr Config kForFewRows[] = {{1, 64, 2, true, 2},
                                  {1, 64, 2, false, 2},
                                  {1, 64, 3, false, 1},
                                  {1, 64, 2, false, 1},
                                  {1, 32, 2, false, 1}};

bool is_fine(i64 grain) { return grain > 0 && grain <= kWarpgroupRows; }

// The runs that a tile is gathered from. Each costs its own copies and registers.
int run_for(i64 grain, int tile, int most_runs = 4) {
  constexpr int kShortestRun = 16;
  if (!is_fine(grain) || !std::has_single_bit(static_cast<u32>(tile))) return tile;
  return std::max({static_cast<int>(std::gcd<i64>(grain, tile)), kShortestRun, tile / most_runs});
}

// The lines of a grid of `rows` that can be cut into patches, or 0.
int line_for(const Grain& grain, i64 rows) {
  constexpr i64 kFewestLines = 4, kMostRows = 1 << 27;  // The last patches' padding fits an int.
  const bool regular =
      grain.line > 0 && grain.line % RowOrder::kStrip == 0 && rows % grain.line == 0;
  return regular && rows >= kFewestLines * grain.line && rows <= kMostRows
             ? static_cast<int>(grain.line)
             : 0;
}

ForwardShape shape_for(const Attention& call, Config config) {
  const auto cell = static_cast<int>(std::gcd<i64>(call.results.pooled_block, config.tile_keys));
  const int line =
      config.warpgroups == 1 || call.pools() ? 0 : line_for(call.grain, call.shape.queries);
  const int run = run_for(call.grain.keys, config.tile_keys, line > 0 ? 8 : 4);
  return {config.warpgroups,
          config.tile_keys,
          config.stages,
          config.query_in_registers,
          config.blocks_per_sm,
          round_up(call.head_size(), 16),
          round_up(call.value_size(), 16),
          tma_can_store(call.results.out),
          call.dropout.has_value(),
          call.pools() ? config.tile_keys : run,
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

ForwardShape pinned_shape(const Attention& call) {
  for (const ForwardShape& shape : feasible_shapes(call)) {
    if (name_of(shape) == call.config) return shape;
  }
  throw unknown_config(call, feasible_configs(call));
}

std::span<const Config> preferences(const Attention& call, int multiprocessors) {
  const MaskShape& shape = call.shape;
  if (shape.queries <= kWarpgroupRows) return kForFewRows;
  // Half-size tiles and split keys put idle multiprocessors to work.
  const i64 tasks = shape.batches * shape.heads * ceil_div<i64>(shape.queries, 2 * kWarpgroupRows);
  if (2 * tasks <= multiprocessors) return kForFewRows;
  if (line_for(call.grain, shape.queries) > 0) return kForPatches;
  if (is_fine(call.grain.queries)) return kForFewRows;
  // The tallest tile wastes too much on padding or on blocks that it does not line up with.
  constexpr i64 kQueriesForTallest = 1024;
  const bool tallest = shape.queries >= kQueriesForTallest && call.grain.queries == 0;
  return std::span(kForLongQueries).subspan(tallest ? 0 : 1);
}

// Those that fit, widest first.
std::vector<BackwardShape> backward_shapes(const Attention& call, const Backward& backward,
                                           Pass pass, int warpgroups, i64 column_grain) {
  const bool aligned = std::ranges::all_of(
      std::array{backward.d_query, backward.d_key, backward.d_value}, tma_can_store);
  // A function's values need registers too.
  const int beside_tiles = backward.plain_score || pass != Pass::kQuery ? 32 : 64;
  // Sums along diagonals take the columns to be consecutive.
  const bool sums = backward.captured_count > 0 && (pass == Pass::kQuery || pass == Pass::kAll);
  const i64 rows = pass == Pass::kQuery ? call.shape.queries : call.shape.keys;
  std::vector<BackwardShape> shapes;
  for (const int columns : {128, 64, 48, 32}) {
    for (const int stages : {4, 3, 2}) {
      const BackwardShape shape{pass,
                                warpgroups,
                                columns,
                                sums ? columns : run_for(column_grain, columns),
                                sums || warpgroups == 1 ? 0 : line_for(call.grain, rows),
                                stages,
                                round_up(call.head_size(), 16),
                                round_up(call.value_size(), 16),
                                int{backward.plain_score},
                                int{call.dropout.has_value()},
                                int{sums && backward.deterministic},
                                int{aligned}};
      if (columns <= shape.tile_rows() && shape.shared_bytes() <= shape.shared_budget() &&
          shape.tile_registers() + beside_tiles <= shape.consumer_registers()) {
        shapes.push_back(shape);
        break;
      }
    }
  }
  return shapes;
}

}  // namespace

std::string name_of(const ForwardShape& shape) {
  using std::to_string;
  return to_string(shape.tile_queries()) + "x" + to_string(shape.tile_keys) + "-s" +
         to_string(shape.stages) + (shape.query_in_registers ? "-regs" : "-smem") +
         (shape.blocks_per_sm > 1 ? "-b" + to_string(shape.blocks_per_sm) : "");
}

std::string name_of(const BackwardShape& shape) {
  constexpr const char* kNames[] = {"dq", "dk", "dv", "dkv", "dqkv"};
  return concat(kNames[static_cast<int>(shape.pass)], "-", shape.tile_rows(), "x",
                shape.tile_columns, "-s", shape.stages);
}

std::vector<std::string> feasible_configs(const Attention& call) {
  std::vector<std::string> names;
  for (const ForwardShape& shape : feasible_shapes(call)) names.push_back(name_of(shape));
  return names;
}

std::vector<ForwardShape> shapes_to_try(const Attention& call, int multiprocessors) {
  if (!call.config.empty()) return {pinned_shape(call)};
  std::vector<ForwardShape> shapes;
  for (const Config config : preferences(call, multiprocessors)) {
    if (const ForwardShape shape = shape_for(call, config); fits(shape)) shapes.push_back(shape);
  }
  return shapes;
}

std::vector<std::vector<BackwardShape>> passes_to_try(const Attention& call,
                                                      const Backward& backward) {
  const auto has_patches = [&](i64 rows) {
    return backward.captured_count == 0 && line_for(call.grain, rows) > 0;
  };
  const auto shapes_for = [&](Pass pass) {
    const Grain grain = pass == Pass::kQuery ? call.grain : call.grain.transposed();
    // Here a grain's queries are the tile's rows. Wide heads leave no room for two blocks.
    if (is_fine(grain.queries) && !has_patches(backward.side(pass != Pass::kQuery).shape.queries)) {
      auto shapes = backward_shapes(call, backward, pass, 1, grain.keys);
      if (!shapes.empty() && shapes.front().tile_columns == kWarpgroupRows) return shapes;
    }
    return backward_shapes(call, backward, pass, 2, grain.keys);
  };
  // Five matmuls in place of seven, where a step's share of the query's gradient is two patches.
  // Small tiles would spend more on adding those shares than the two matmuls cost.
  if (!backward.deterministic && (!is_fine(call.grain.keys) || has_patches(call.shape.keys))) {
    auto fused = backward_shapes(call, backward, Pass::kAll, 2, call.grain.queries);
    std::erase_if(fused, [](const BackwardShape& shape) {
      return shape.tile_columns % kSlabColumns != 0 ||
             shape.tile_columns * round_up(shape.head_size, kSlabColumns) != 2 * kPatchEntries;
    });
    if (!fused.empty()) return {fused};
  }
  if (auto both = shapes_for(Pass::kKeyAndValue); !both.empty()) {
    return {both, shapes_for(Pass::kQuery)};
  }
  // Wide heads leave no room for both of the keys' gradients.
  return {shapes_for(Pass::kValue), shapes_for(Pass::kKey), shapes_for(Pass::kQuery)};
}

}  // namespace foveate::cuda
