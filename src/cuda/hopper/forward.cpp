#include <algorithm>

#include "src/cuda/fine_tiles.h"
#include "src/cuda/hopper/family.h"
#include "src/cuda/shapes.h"

namespace foveate::cuda::hopper {
namespace {

struct Layout {
  int warpgroups, tile_keys, stages;
  bool query_in_registers;
  int blocks_per_sm = 1, cluster = 1;
};
constexpr bool kRegisters = true, kShared = false;

// Best first. A call takes the first that fits its head sizes.
constexpr Layout kForLongQueries[] = {{3, 128, 2, kShared}, {2, 128, 2, kRegisters},
                                      {2, 128, 2, kShared}, {2, 80, 2, kShared},
                                      {2, 64, 2, kShared},  {2, 32, 2, kShared}};
constexpr auto kForWideHeads = std::span(kForLongQueries).subspan(1);
// A narrow query gains less from registers than its copy costs.
constexpr auto kForNarrowHeads = std::span(kForLongQueries).subspan(2);
// For heads that only just leave the tallest tile no room for kUsualKeys.
constexpr Layout kForMiddlingHeads[] = {
    {3, 64, 3, kRegisters}, {2, 128, 2, kRegisters}, {2, 128, 2, kShared}};
constexpr int kMiddlingHead = 96;
// It fetches each tile of keys for half as many queries again, which a card at its power limit
// rewards in long launches.
constexpr Layout kForLongRows[] = {
    {3, 80, 2, kShared}, {2, 128, 2, kRegisters}, {2, 128, 2, kShared}};
constexpr Layout kForManyKeys[] = {
    {2, 176, 2, kShared}, {2, 128, 2, kRegisters}, {2, 128, 2, kShared}};
constexpr Layout kForWidestHeads[] = {
    {2, 64, 2, kRegisters}, {2, 48, 2, kRegisters}, {2, 32, 2, kRegisters}, {2, 32, 2, kShared}};
constexpr Layout kForPatches[] = {{2, 128, 2, kShared}, {2, 64, 2, kShared}, {2, 32, 2, kShared}};
// A stage is busy for longer, since its tiles are widened where they land.
constexpr Layout kForE4M3[] = {
    {2, 128, 3, kRegisters}, {2, 128, 2, kShared}, {2, 64, 3, kShared}, {2, 64, 2, kShared}};
// For short queries and small blocks.
constexpr Layout kForFewRows[] = {{1, 64, 2, kRegisters, 2},
                                  {1, 64, 2, kShared, 2},
                                  {1, 64, 3, kShared},
                                  {1, 64, 2, kShared},
                                  {1, 32, 2, kShared}};

// Tiles of more than kUsualKeys make up for their padding and their unstaged output only over many
// keys, and only for heads of kUsualHead.
constexpr int kUsualKeys = 128, kUsualHead = 128;
constexpr i64 kManyKeys = 8192;
// With fewer queries, the tallest tile wastes too much on a mask's edges.
constexpr i64 kLongMaskedQueries = 2048;
// Narrower tiles spend most of a step on its fixed costs, and leave a cluster little to share.
constexpr int kFewKeys = 64;

// Under a band, a row meets half of it or more.
bool has_many_keys(const ForwardProblem& problem) {
  return problem.masked() ? problem.band.value_or(0) >= 2 * kManyKeys && problem.grain == Grain{}
                          : problem.shape.keys >= kManyKeys;
}

bool suits_tallest_tile(const ForwardProblem& problem) {
  const i64 queries = problem.shape.queries;
  if (problem.masked()) {
    // It does not line up with a mask's blocks, nor with a narrow band.
    return queries >= kLongMaskedQueries && problem.grain.queries == 0 &&
           problem.band.value_or(kLongMaskedQueries) >= kLongMaskedQueries / 2;
  }
  // It makes up for an eighth more padding.
  return 8 * round_up<i64>(queries, 3 * kWarpgroupRows) <=
         9 * round_up<i64>(queries, 2 * kWarpgroupRows);
}

bool has_long_rows(const ForwardProblem& problem) {
  constexpr i64 kLongRows = 3072;
  const auto [batches, heads, queries, keys] = problem.shape;
  // The last wave may be nearly empty.
  const auto rows_in_turn = [&](i64 tile) {
    return tile *
           ceil_div<i64>(batches * heads * ceil_div(queries, tile), problem.target.multiprocessors);
  };
  return reads_in_place(problem) && !problem.drops() && problem.bias_bytes == 0 &&
         problem.grain == Grain{} && suits_tallest_tile(problem) &&
         (problem.masked() ? problem.band.value_or(0) : keys) >= kLongRows &&
         20 * rows_in_turn(3 * kWarpgroupRows) <= 21 * rows_in_turn(2 * kWarpgroupRows);
}

std::span<const Layout> preferences(const ForwardProblem& problem, bool few_rows) {
  if (few_rows) return kForFewRows;
  if (problem.head_size > kWidestResult) return kForWidestHeads;
  if (line_for(problem.grain, problem.shape.queries) > 0) return kForPatches;
  if (problem.e4m3_keys) return kForE4M3;
  // Part of the query in registers gains more there than a wider tile would.
  if (problem.value_size == kWidestResult) return kForWidestHeads;
  if (problem.head_size > kMiddlingHead && problem.head_size <= 3 * kSlabColumns &&
      problem.value_size <= kUsualHead && has_long_rows(problem)) {
    return kForLongRows;
  }
  const bool plain = reads_in_place(problem) && problem.plain_score && !problem.drops();
  if (plain && has_many_keys(problem) && problem.head_size == kUsualHead &&
      problem.value_size == kUsualHead) {
    return kForManyKeys;
  }
  const bool narrow = problem.head_size <= kSlabColumns;
  if (!suits_tallest_tile(problem)) return narrow ? kForNarrowHeads : kForWideHeads;
  const bool middling = !narrow && std::max(problem.head_size, problem.value_size) <= kMiddlingHead;
  if (middling && shares_all_tiles(problem)) return kForMiddlingHeads;
  return kForLongQueries;
}

std::vector<Layout> all_layouts() {
  std::vector<Layout> layouts;
  for (const auto& [warpgroups, blocks] : {std::pair{3, 1}, {2, 1}, {1, 1}, {1, 2}}) {
    for (const int keys : {176, 128, 80, 64, 48, 32}) {
      for (const int stages : {2, 3}) {
        for (const bool in_registers : {kRegisters, kShared}) {
          layouts.push_back({warpgroups, keys, stages, in_registers, blocks});
          if (warpgroups > 1 && keys > kFewKeys) {
            layouts.push_back({warpgroups, keys, stages, in_registers, blocks, 2});
          }
        }
      }
    }
  }
  return layouts;
}

bool fits(const ForwardShape& shape) {
  // ptxas wants each single matmul to fit the registers that a thread is launched with.
  return shape.essential_bytes() <= shape.shared_budget() &&
         shape.value_size / 2 + kRegistersBesideTiles <= shape.registers_at_launch() &&
         shape.spare_registers() >= 0 && (!shape.query_in_registers || shape.held_columns() > 0);
}

std::vector<ForwardShape> those_that_fit(const ForwardProblem& problem,
                                         std::span<const Layout> layouts) {
  std::vector<ForwardShape> shapes;
  for (const Layout& layout : layouts) {
    if (layout.cluster > 1 && !shares_all_tiles(problem)) continue;
    if (layout.tile_keys > kUsualKeys && !(reads_in_place(problem) && problem.grain == Grain{})) {
      continue;
    }
    ForwardShape shape{};
    shape.warpgroups = layout.warpgroups, shape.tile_keys = layout.tile_keys;
    shape.stages = layout.stages, shape.query_in_registers = layout.query_in_registers;
    shape.blocks_per_sm = layout.blocks_per_sm, shape.cluster = layout.cluster;
    shape = completed(shape, problem);
    if (shape.run_keys == shape.tile_keys && shape.line == 0) shape.bias_bytes = problem.bias_bytes;
    if (!fits(shape)) shape.bias_bytes = 0;
    if (fits(shape)) shapes.push_back(shape);
  }
  return shapes;
}

class Forwards final : public ForwardKernels {
  const char* header() const override { return "kernels/forward/kernel.cuh"; }

  std::vector<ForwardShape> candidates(const ForwardProblem& problem) const override {
    return those_that_fit(problem, all_layouts());
  }

  std::vector<ForwardShape> by_rule(const ForwardProblem& problem, bool few_rows) const override {
    return with_bias_tiles(those_that_fit(problem, preferences(problem, few_rows)));
  }

  bool is_last_resort(const ForwardShape& shape, bool few_rows) const override {
    // Nothing then runs beside its softmax.
    const bool alone = shape.warpgroups * shape.blocks_per_sm == 1;
    return shape.tile_keys < kFewKeys || (alone && !few_rows);
  }

  void add_tensors(ForwardParams& params, const ForwardShape& shape,
                   const Tensors& tensors) const override {
    const Schedule& schedule = params.walk.schedule;
    const int key_rows = shape.page_size > 0 ? shape.piece_rows() : shape.run_keys;
    params.query =
        tensor_map(tensors.query, shape.line > 0 ? RowOrder::kStrip : schedule.packed_queries,
                   schedule.packed_heads);
    const TensorView value = in_two_bytes(tensors.value);
    params.key = tensor_map(in_two_bytes(tensors.key), key_rows);
    params.value = tensor_map(value, key_rows);
    if (shape.page_size > 0) {
      params.least_values = tensor_map(value, kLeastPieceRows);
      params.value_row = tensor_map(value, 1);
    }
    if (shape.bias_bytes > 0) {
      params.bias = bias_map(tensors.bias, shape.tile_queries(), shape.tile_keys);
    }
    if (shape.stages_output()) params.out = tensor_map(tensors.out, kWarpRows);
  }
};
constexpr Forwards kForwards;

}  // namespace

const ForwardKernels& forward_kernels() { return kForwards; }

}  // namespace foveate::cuda::hopper
