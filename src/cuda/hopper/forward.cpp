#include <algorithm>

#include "src/cuda/fine_tiles.h"
#include "src/cuda/hopper/family.h"
#include "src/cuda/shapes.h"
#include "src/expr/matches.h"

namespace foveate::cuda::hopper {
namespace {

struct Layout {
  int warpgroups, tile_keys, stages;
  bool query_in_registers;
  int blocks_per_sm = 1, cluster = 1, heads = 1;
  bool values_first = false, is_cut = false;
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
// With packed heads, whose few queries meet little more than the band itself.
constexpr Layout kForNarrowBands[] = {{3, 64, 3, kShared}, {2, 128, 2, kShared}};
constexpr Layout kForManyKeys[] = {
    {2, 176, 2, kShared}, {2, 128, 2, kRegisters}, {2, 128, 2, kShared}};
constexpr Layout kForWidestHeads[] = {
    {2, 64, 2, kRegisters}, {2, 48, 2, kRegisters}, {2, 32, 2, kRegisters}, {2, 32, 2, kShared}};
constexpr Layout kForPatches[] = {{2, 128, 2, kShared}, {2, 64, 2, kShared}, {2, 32, 2, kShared}};
// A stage is busy for longer, since its tiles are widened where they land.
constexpr Layout kForE4M3[] = {
    {2, 128, 3, kRegisters}, {2, 128, 2, kShared}, {2, 64, 3, kShared}, {2, 64, 2, kShared}};
// Twice the accumulators leave room for few keys.
constexpr Layout kForTangents[] = {{2, 64, 3, kShared}, {2, 48, 3, kShared}, {2, 32, 3, kShared}};
// For short queries and small blocks.
constexpr Layout kForFewRows[] = {{1, 64, 2, kRegisters, 2},
                                  {1, 64, 2, kShared, 2},
                                  {1, 64, 3, kShared},
                                  {1, 64, 2, kShared},
                                  {1, 32, 2, kShared}};

constexpr Layout cut(Layout layout) { return layout.is_cut = true, layout; }
constexpr Layout values_first(Layout layout) { return layout.values_first = true, layout; }
constexpr Layout kForEightBits[] = {{2, 128, 4, kShared},
                                    values_first({2, 128, 3, kShared}),
                                    values_first({2, 128, 2, kShared}),
                                    values_first({2, 64, 3, kShared})};
constexpr Layout kForFewRowsInEightBits[] = {{1, 64, 3, kShared, 2},
                                             values_first({1, 64, 2, kShared, 2}),
                                             values_first({1, 64, 3, kShared})};

// Tiles of more than kUsualKeys make up for their padding and their unstaged output only over many
// keys, and only for heads of kUsualHead.
constexpr int kUsualKeys = 128, kUsualHead = 128;
constexpr i64 kManyKeys = 8192;
// With fewer queries, the tallest tile wastes too much on a mask's edges.
constexpr i64 kLongMaskedQueries = 2048;
constexpr i64 kLongRows = 3072, kNarrowBand = 256;
// Narrower tiles spend most of a step on its fixed costs, and leave a cluster little to share.
constexpr int kFewKeys = 64;

// Under a band, a row meets half of it or more.
bool has_many_keys(const ForwardProblem& problem) {
  return problem.masked() ? problem.band.value_or(0) >= 2 * kManyKeys && problem.grain.is_smooth()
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

// The rows that a multiprocessor takes one after another. The last wave may be nearly empty.
i64 rows_in_turn(const ForwardProblem& problem, int warpgroups, int packed_heads = 1) {
  const auto [batches, heads, queries, keys] = problem.shape;
  const i64 rows = warpgroups * kWarpgroupRows,
            tasks = batches * heads / packed_heads * ceil_div(queries, rows / packed_heads);
  return rows * ceil_div<i64>(tasks, problem.target.multiprocessors);
}

// The most heads that can share a tall tile. Each has whole strips, and all have the same plan.
int most_heads(const ForwardProblem& problem, int warpgroups) {
  if (warpgroups == 1 || problem.pools() || problem.bias_bytes > 0 || problem.tangents ||
      line_for(problem.grain, problem.shape.queries) > 0) {
    return 1;
  }
  // Fewer queries than this gain nothing, unless the mask's blocks are as fine.
  constexpr i64 kFewestQueries = 2 * kWarpRows;
  const i64 queries = is_fine(problem.grain.queries)
                          ? std::gcd<i64>(problem.grain.queries, kWarpgroupRows)
                          : kFewestQueries;
  const i64 alike = std::gcd<i64>(problem.heads_per_key_head(), problem.programs.heads_alike);
  const int strips = warpgroups * kWarpgroupRows / kWarpRows;
  auto heads = static_cast<int>(strips * kWarpRows / std::max<i64>(queries, kWarpRows));
  while (alike % heads != 0 || strips % heads != 0) --heads;
  return heads;
}

// With fewer queries, a tile wastes less on a mask's edges and on padding.
int heads_by_rule(const ForwardProblem& problem, int warpgroups) {
  const int heads = most_heads(problem, warpgroups);
  // A request ends anywhere in its last tile, which makes every step of that tile partial.
  if (is_fine(problem.grain.queries) || problem.varlen) return heads;
  if (!problem.is_long()) return 1;
  constexpr i64 kMostQueries = 1 << 17;  // Beyond, the plan's rows would be too many.
  // Square tiles end on the diagonal anyway.
  const bool is_square =
      warpgroups == 2 && std::max(problem.head_size, problem.value_size) <= kUsualHead;
  const bool starts_anywhere = problem.grain.two_ends && problem.head_size > kSlabColumns;
  const bool has_edges = problem.masked() && (!is_square || starts_anywhere) &&
                         problem.shape.queries <= kMostQueries && problem.grain.queries == 0 &&
                         problem.band.value_or(0) < kLongRows * 2;
  return has_edges || rows_in_turn(problem, warpgroups, heads) < rows_in_turn(problem, warpgroups)
             ? heads
             : 1;
}

bool suits_three_warpgroups(const ForwardProblem& problem) {
  return reads_in_place(problem) && !problem.drops() && problem.bias_bytes == 0 &&
         problem.grain.is_smooth() &&
         20 * rows_in_turn(problem, 3, heads_by_rule(problem, 3)) <=
             21 * rows_in_turn(problem, 2, heads_by_rule(problem, 2));
}

bool has_long_rows(const ForwardProblem& problem) {
  return suits_tallest_tile(problem) &&
         (problem.masked() ? problem.band.value_or(0) : problem.shape.keys) >= kLongRows;
}

// Whether packing leaves the tallest tile no more queries than a low one has.
bool packs_tightly(const ForwardProblem& problem) {
  return problem.masked() && heads_by_rule(problem, 3) >= 3;
}

bool has_documents(const ForwardProblem& problem) {
  return problem.masked() && problem.grain.two_ends &&
         !matches_of(*problem.programs.mask.program).empty();
}

// A costly mask's bits lie on the grid.
bool can_cut(const ForwardProblem& problem) {
  return has_documents(problem) && reads_in_place(problem) && !problem.has_mask_bits &&
         !problem.tangents && !problem.eight_bits;
}

std::span<const Layout> preferences_in_eight_bits(const ForwardProblem& problem, bool few_rows) {
  // On a grid, a low tile's many short copies cost more than its finer rows save.
  const bool on_grid = problem.grain.key_line > 0;
  if (few_rows && (!on_grid || has_few_rows(problem))) return kForFewRowsInEightBits;
  // Many runs leave no registers for a second output.
  return std::span(kForEightBits).subspan(run_for(problem.grain, kUsualKeys) < kFewKeys ? 1 : 0);
}

std::span<const Layout> preferences(const ForwardProblem& problem, bool few_rows) {
  if (problem.tangents) return kForTangents;
  if (problem.eight_bits) return preferences_in_eight_bits(problem, few_rows);
  if (few_rows) return kForFewRows;
  if (problem.head_size > kWidestResult) return kForWidestHeads;
  if (line_for(problem.grain, problem.shape.queries) > 0) return kForPatches;
  if (problem.e4m3_keys) return kForE4M3;
  // Part of the query in registers gains more there than a wider tile would.
  if (problem.value_size == kWidestResult) return kForWidestHeads;
  if (problem.head_size > kMiddlingHead && problem.head_size <= 3 * kSlabColumns &&
      problem.value_size <= kUsualHead && suits_three_warpgroups(problem) &&
      (has_long_rows(problem) || packs_tightly(problem))) {
    return kForLongRows;
  }
  const bool plain = reads_in_place(problem) && problem.plain_score && !problem.drops();
  if (plain && has_many_keys(problem) && problem.head_size == kUsualHead &&
      problem.value_size == kUsualHead) {
    return kForManyKeys;
  }
  const bool narrow = problem.head_size <= kSlabColumns;
  if (narrow && problem.value_size <= kUsualHead && problem.grain.two_ends &&
      problem.band.value_or(kManyKeys) <= kNarrowBand && suits_three_warpgroups(problem) &&
      packs_tightly(problem)) {
    return kForNarrowBands;
  }
  // The pages' many copies are then shared by more rows.
  if (narrow && problem.varlen && packs_tightly(problem)) return kForLongQueries;
  // Square tiles end on the diagonal, which is much of a document's work.
  const bool has_causal_documents = has_documents(problem) && !problem.grain.loose_ends;
  if (narrow && has_causal_documents && !packs_tightly(problem)) return kForNarrowHeads;
  if (!suits_tallest_tile(problem)) return narrow ? kForNarrowHeads : kForWideHeads;
  const bool middling = !narrow && std::max(problem.head_size, problem.value_size) <= kMiddlingHead;
  if (middling && shares_all_tiles(problem)) return kForMiddlingHeads;
  return kForLongQueries;
}

std::vector<Layout> layouts_by_rule(const ForwardProblem& problem, bool few_rows) {
  // Packed heads follow small blocks as well as a low tile does.
  const bool packs_blocks =
      is_fine(problem.grain.queries) && most_heads(problem, 2) > 1 && !has_few_rows(problem);
  const std::span<const Layout> preferred = preferences(problem, few_rows && !packs_blocks);
  std::vector<Layout> layouts(preferred.begin(), preferred.end());
  for (Layout& layout : layouts) layout.heads = heads_by_rule(problem, layout.warpgroups);
  return layouts;
}

std::vector<Layout> all_layouts(const ForwardProblem& problem) {
  const std::vector<int> widths =
      problem.eight_bits ? std::vector{192, 128, 96, 64} : std::vector{176, 128, 80, 64, 48, 32};
  const bool cuts = can_cut(problem);
  std::vector<Layout> layouts;
  for (const auto& [warpgroups, blocks] : {std::pair{3, 1}, {2, 1}, {1, 1}, {1, 2}}) {
    for (const int keys : widths) {
      for (int stages = 2; stages <= (problem.eight_bits ? 4 : 3); ++stages) {
        for (const bool in_registers : {kRegisters, kShared}) {
          layouts.push_back({warpgroups, keys, stages, in_registers, blocks});
          if (warpgroups > 1 && keys > kFewKeys && !problem.eight_bits) {
            layouts.push_back({warpgroups, keys, stages, in_registers, blocks, 2});
          }
          if (cuts && warpgroups > 1 && keys % kFewKeys == 0) {
            layouts.push_back(cut({warpgroups, keys, stages, in_registers}));
          }
          if (const int heads = most_heads(problem, warpgroups); heads > 1) {
            layouts.push_back({warpgroups, keys, stages, in_registers, blocks, 1, heads});
          }
        }
      }
    }
  }
  for (std::size_t i = 0, count = problem.eight_bits ? layouts.size() : 0; i < count; ++i) {
    layouts.push_back(values_first(layouts[i]));
  }
  return layouts;
}

bool fits(const ForwardShape& shape) {
  if (shape.eight_bits && !shape.values_first && shape.value_size > kUsualHead) return false;
  // ptxas wants each single matmul to fit the registers that a thread is launched with.
  return shape.essential_bytes() <= shape.shared_budget() &&
         shape.value_size / 2 + kRegistersBesideTiles <= shape.registers_at_launch() &&
         shape.spare_registers() >= 0 && (!shape.query_in_registers || shape.held_columns() > 0);
}

std::vector<ForwardShape> those_that_fit(const ForwardProblem& problem,
                                         std::span<const Layout> layouts) {
  std::vector<ForwardShape> shapes;
  for (const Layout& layout : layouts) {
    if (problem.tangents &&
        (layout.warpgroups != 2 || layout.query_in_registers || layout.cluster > 1)) {
      continue;
    }
    if (layout.cluster > 1 && !shares_all_tiles(problem)) continue;
    if (layout.tile_keys > kUsualKeys && !(reads_in_place(problem) && problem.grain.is_smooth())) {
      continue;
    }
    ForwardShape shape{};
    shape.heads = layout.heads, shape.values_first = layout.values_first;
    shape.is_cut = layout.is_cut;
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

TensorMap query_map(const TensorView& query, const ForwardShape& shape, const Schedule& schedule) {
  return tensor_map(query, shape.line > 0 ? RowOrder::kStrip : schedule.packed_queries,
                    schedule.packed_heads);
}

class Forwards final : public ForwardKernels {
  const char* header() const override { return "kernels/forward/kernel.cuh"; }

  std::vector<ForwardShape> candidates(const ForwardProblem& problem) const override {
    return those_that_fit(problem, all_layouts(problem));
  }

  std::vector<ForwardShape> by_rule(const ForwardProblem& problem, bool few_rows) const override {
    return with_bias_tiles(those_that_fit(problem, layouts_by_rule(problem, few_rows)));
  }

  bool is_last_resort(const ForwardShape& shape, bool few_rows) const override {
    // Nothing then runs beside its softmax.
    const bool alone = shape.warpgroups * shape.blocks_per_sm == 1;
    return shape.tile_keys < kFewKeys || (alone && !few_rows);
  }

  void add_tensors(ForwardParams& params, const ForwardShape& shape,
                   const Tensors& tensors) const override {
    const int key_rows = shape.page_size > 0 ? shape.piece_rows() : shape.run_keys;
    params.query = query_map(tensors.query, shape, params.walk.schedule);
    const TensorView value = in_two_bytes(tensors.value);
    params.key = tensor_map(in_two_bytes(tensors.key), key_rows);
    if (!shape.eight_bits) params.value = tensor_map(value, key_rows);
    if (shape.page_size > 0) {
      params.least_values = tensor_map(value, kLeastPieceRows);
      params.value_row = tensor_map(value, 1);
    }
    if (shape.joins_runs()) {
      params.whole_key = tensor_map(tensors.key, shape.tile_keys);
      params.whole_value = tensor_map(value, shape.tile_keys);
    }
    if (shape.bias_bytes > 0) {
      params.bias = bias_map(tensors.bias, shape.tile_rows(), shape.tile_keys);
    }
    if (shape.stages_output()) params.out = tensor_map(tensors.out, kWarpRows);
  }

  void add_tangents(DualParams& params, const ForwardShape& shape,
                    const Tensors& tangents) const override {
    params.tangents.query = query_map(tangents.query, shape, params.walk.schedule);
    params.tangents.key = tensor_map(tangents.key, shape.run_keys);
    params.tangents.value = tensor_map(tangents.value, shape.run_keys);
  }
};
constexpr Forwards kForwards;

}  // namespace

const ForwardKernels& forward_kernels() { return kForwards; }

}  // namespace foveate::cuda::hopper
