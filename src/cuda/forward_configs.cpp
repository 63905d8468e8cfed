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
  int warps = 0, strips = 0;
  int cluster = 1;
};

constexpr Layout portable(int warps, int strips, int keys) {
  return {0, keys, 0, false, 1, warps, strips};
}

// Best first. A call takes the first that fits its head sizes.
constexpr Layout kForLongQueries[] = {{3, 128, 2, false, 1}, {2, 128, 2, true, 1},
                                      {2, 128, 2, false, 1}, {2, 80, 2, false, 1},
                                      {2, 64, 2, false, 1},  {2, 32, 2, false, 1}};
// Wide tiles make up for their padding and their unstaged output only over many keys.
constexpr i64 kManyKeys = 8192;
constexpr Layout kForManyKeys[] = {
    {2, 176, 2, false, 1}, {2, 128, 2, true, 1}, {2, 128, 2, false, 1}};
constexpr Layout kForPatches[] = {
    {2, 128, 2, false, 1}, {2, 64, 2, false, 1}, {2, 32, 2, false, 1}};
// For short queries and small blocks.
constexpr Layout kForFewRows[] = {{1, 64, 2, true, 2},
                                  {1, 64, 2, false, 2},
                                  {1, 64, 3, false, 1},
                                  {1, 64, 2, false, 1},
                                  {1, 32, 2, false, 1}};

// Two strips halve a warp's loads from shared memory.
constexpr Layout kPortable[] = {portable(4, 2, 64), portable(8, 1, 64), portable(4, 1, 64),
                                portable(4, 1, 32), portable(2, 1, 32), portable(2, 1, 16)};

ForwardShape shape_for(const Attention& call, const Target& target, Layout layout) {
  const WarpGrid warps = layout.warps == 0 ? WarpGrid{}
                                           : warps_for(call.query.dtype, call.value_size(),
                                                       layout.warps, layout.strips);
  ForwardShape shape{layout.warpgroups,
                     layout.tile_keys,
                     layout.stages,
                     layout.query_in_registers,
                     layout.blocks_per_sm,
                     round_up(call.head_size(), 16),
                     round_up(call.value_size(), 16 * std::max(warps.slices, 1)),
                     tma_can_store(call.results.out),
                     call.dropout.has_value(),
                     layout.tile_keys,
                     0,
                     0,
                     call.page_size(),
                     warps,
                     layout.cluster};
  if (call.pools()) {
    shape.pooled_keys =
        static_cast<int>(std::gcd<i64>(call.results.pooled_block, layout.tile_keys));
  } else {
    shape.line = shape.packs_and_splits() ? 0 : line_for(call.grain, call.shape.queries);
    shape.run_keys = run_for(call.grain, layout.tile_keys, shape.line > 0 ? 8 : 4);
  }
  if (warps.portable()) {
    shape.blocks_per_sm = portable_blocks_per_sm(target, shape.threads(), shape.shared_bytes());
  }
  return shape;
}

bool fits(const ForwardShape& shape, const Target& target) {
  constexpr int kRegistersBesideTiles = 32;
  if (const WarpGrid& warps = shape.warps; warps.portable()) {
    // In fp32, each operand takes four times the registers.
    const int tiles =
        warps.strips *
        (shape.value_size / warps.slices + shape.tile_keys * warps.element_bytes / 2) / 2;
    return shape.threads() <= kMostPortableThreads && shape.shared_bytes() <= target.shared_bytes &&
           tiles + kRegistersBesideTiles * warps.element_bytes <= 256;
  }
  // ptxas wants each single matmul to fit the registers that a thread is launched with.
  return shape.essential_bytes() <= shape.shared_budget() &&
         shape.value_size / 2 + kRegistersBesideTiles <= shape.registers_at_launch() &&
         shape.tile_registers() + kRegistersBesideTiles <= shape.consumer_registers();
}

std::vector<Layout> all_layouts(bool of_portable_path) {
  std::vector<Layout> layouts;
  if (of_portable_path) {
    for (const auto& [warps, strips] : {std::pair{4, 2}, {8, 1}, {4, 1}, {2, 1}}) {
      for (const int keys : {128, 64, 32, 16}) layouts.push_back(portable(warps, strips, keys));
    }
    return layouts;
  }
  for (const auto& [warpgroups, blocks] : {std::pair{3, 1}, {2, 1}, {1, 1}, {1, 2}}) {
    for (const int keys : {176, 128, 80, 64, 32}) {
      for (const int stages : {2, 3}) {
        for (const bool in_registers : {true, false}) {
          layouts.push_back({warpgroups, keys, stages, in_registers, blocks});
          if (warpgroups > 1 && keys > 64) {
            layouts.push_back({warpgroups, keys, stages, in_registers, blocks, 0, 0, 2});
          }
        }
      }
    }
  }
  return layouts;
}

bool shares_all_tiles(const Attention& call) {
  return !call.masked() && !call.pools() && !call.paged();
}

std::vector<ForwardShape> those_that_fit(const Attention& call, const Target& target,
                                         std::span<const Layout> layouts) {
  std::vector<ForwardShape> shapes;
  for (const Layout layout : layouts) {
    const ForwardShape shape = shape_for(call, target, layout);
    const bool only_dense = shape.cluster > 1 || shape.tile_keys > 128;
    if (fits(shape, target) && (!only_dense || shares_all_tiles(call))) shapes.push_back(shape);
  }
  return shapes;
}

std::vector<ForwardShape> feasible_shapes(const Attention& call, const Target& target) {
  return those_that_fit(call, target, all_layouts(is_portable(call, target)));
}

ForwardShape shape_named(const Attention& call, const Target& target, const std::string& name) {
  for (const ForwardShape& shape : feasible_shapes(call, target)) {
    if (name_of(shape) == name) return shape;
  }
  throw unknown_config(call, feasible_kernels(call, target));
}

bool wants_few_rows(const Attention& call, const Target& target) {
  const MaskShape& shape = call.shape;
  // Half-size tiles and split keys put idle multiprocessors to work.
  const i64 tasks = shape.batches * shape.heads * ceil_div<i64>(shape.queries, 2 * kWarpgroupRows);
  return shape.queries <= kWarpgroupRows ||
         (2 * tasks <= target.multiprocessors && !call.batch_invariant) ||
         (is_fine(call.grain.queries) && line_for(call.grain, shape.queries) == 0);
}

std::span<const Layout> preferences(const Attention& call, const Target& target, bool few_rows) {
  if (is_portable(call, target)) return std::span(kPortable).subspan(few_rows ? 2 : 0);
  if (few_rows) return kForFewRows;
  const i64 queries = call.shape.queries;
  if (line_for(call.grain, queries) > 0) return kForPatches;
  const bool plain = shares_all_tiles(call) && call.score.is_plain_score() && !call.dropout;
  if (plain && std::min(queries, call.shape.keys) >= kManyKeys && call.head_size() == 128 &&
      call.value_size() == 128) {
    return kForManyKeys;
  }
  // The tallest tile wastes too much on padding or on blocks that it does not line up with.
  if (queries >= (call.masked() ? 2048 : 384) && call.grain.queries == 0) return kForLongQueries;
  // A narrow query gains less from registers than its copy costs.
  return std::span(kForLongQueries).subspan(call.head_size() <= kSlabColumns ? 2 : 1);
}

}  // namespace

std::string name_of(const ForwardShape& shape) {
  using std::to_string;
  if (shape.warps.portable()) {
    return concat(shape.tile_queries(), "x", shape.tile_keys, "-w", shape.threads() / 32);
  }
  return to_string(shape.tile_queries()) + "x" + to_string(shape.tile_keys) + "-s" +
         to_string(shape.stages) + (shape.query_in_registers ? "-regs" : "-smem") +
         (shape.blocks_per_sm > 1 ? "-b" + to_string(shape.blocks_per_sm) : "") +
         (shape.cluster > 1 ? "-c" + to_string(shape.cluster) : "");
}

std::vector<std::string> feasible_kernels(const Attention& call, const Target& target) {
  std::vector<std::string> names;
  for (const ForwardShape& shape : feasible_shapes(call, target)) names.push_back(name_of(shape));
  return names;
}

std::vector<ForwardShape> shapes_to_try(const Attention& call, const tune::Config& config,
                                        const Target& target) {
  const bool few_rows = config.splits > 1 || wants_few_rows(call, target);
  std::vector<ForwardShape> shapes =
      config.kernel.empty() ? those_that_fit(call, target, preferences(call, target, few_rows))
                            : std::vector{shape_named(call, target, config.kernel)};
  if (config.splits > 1 && (!shapes.front().packs_and_splits() || call.pools())) {
    throw ValueError(concat("splits is ", config.splits,
                            " but must be 1 unless the tile has 64 queries or fewer"));
  }
  return shapes;
}

tune::Alternatives alternatives_to(const tune::Config& config, const Attention& call,
                                   const Target& target) {
  const int fewest_keys = is_portable(call, target) ? 32 : 64;
  const bool few_rows = wants_few_rows(call, target);
  tune::Alternatives others;
  for (const ForwardShape& shape : feasible_shapes(call, target)) {
    const bool alone = shape.warpgroups * shape.blocks_per_sm == 1;
    const bool mostly_padding = shape.tile_queries() - kWarpgroupRows >= call.shape.queries;
    if (mostly_padding) continue;
    const bool small = shape.tile_keys < fewest_keys || (alone && !few_rows);
    (small ? others.smaller : others.kernels).push_back(name_of(shape));
  }
  if (config.kernel.empty()) return others;
  const ForwardShape shape = shape_named(call, target, config.kernel);
  if (call.masked()) others.knobs.group = {1, 4, 16};
  if (call.pools()) return others;  // Each thread block has scratch of its own.
  others.knobs.tiles = {1, 4};
  if (!shape.trades_registers()) others.knobs.max_registers = {168};
  // More would only cost scratch.
  const i64 tasks = ceil_div<i64>(call.rows(), kWarpgroupRows);
  for (int splits = 1;
       shape.packs_and_splits() && splits * tasks <= 16 * i64{target.multiprocessors} &&
       splits <= std::min<i64>(call.shape.keys / shape.tile_keys, 256);
       splits += std::max(1, splits / 2)) {
    others.knobs.splits.push_back(splits);
  }
  return others;
}

}  // namespace foveate::cuda
