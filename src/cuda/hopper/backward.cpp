#include <algorithm>

#include "src/cuda/hopper/family.h"
#include "src/cuda/shapes.h"

namespace foveate::cuda::hopper {
namespace {

using Shapes = std::vector<BackwardShape>;

constexpr int kLow = kWarpgroupRows, kTall = 2 * kWarpgroupRows, kHeights[] = {kTall, kLow};
// For the doubtful rows' sums, whose exponentials take two warpgroups longer than their matmuls.
constexpr int kTallest = 3 * kWarpgroupRows;

// Where a row meets no more columns than this, wide tiles would be mostly padding or masked.
constexpr i64 kOneWideTile = 128;

// Clearing and rounding the query's sums must be paid for by more keys than this.
i64 too_few_keys(int head_size) { return head_size <= kSlabColumns ? 384 : 640; }

// A relay spares that, but costs a little in every step, and more where all tasks are alike.
i64 too_few_keys_to_relay(int head_size) { return head_size <= kSlabColumns ? 224 : 320; }
i64 most_keys_to_relay(int head_size) { return head_size <= kSlabColumns ? 2048 : 3072; }
i64 widest_band_to_relay(int head_size) { return head_size <= kSlabColumns ? 5120 : 12288; }

// Past this head size, the launch that sums a bias's gradient has no room for two stages.
constexpr int kWidestToSumBias = 128;

bool is_wide(const BackwardProblem& problem) {
  return std::max(problem.head_size, problem.value_size) > kWidestResult;
}

bool fits(const BackwardShape& shape) {
  // With all gradients in one launch, a step's share of the query's is one patch for each warp.
  const bool one_patch_each = shape.tile_columns % kSlabColumns == 0 &&
                              shape.tile_columns * shape.slabs() == shape.tile_rows();
  // A wide pair has nothing smaller to fall back on, so a function's values may spill.
  const int beside = shape.is_wide() ? kRegistersBesideTiles : registers_beside_tiles(shape);
  // Steps that drew numbers for several runs at once could wait for each other.
  const bool can_relay = shape.owns_queries == 0 && shape.run_columns == shape.tile_columns;
  if (shape.relays && !can_relay) return false;
  return shape.tile_columns <= shape.tile_rows() && (shape.pass != Pass::kAll || one_patch_each) &&
         shape.shared_bytes() <= shape.shared_budget() &&
         shape.tile_registers() + beside <= shape.consumer_registers();
}

// Of each width, those that take the bias as tiles come first.
void add_those_that_fit(const BackwardProblem& problem, BackwardShape shape, Shapes& shapes) {
  shape.leaves_bias = int{problem.trains_bias &&
                          std::max(problem.head_size, problem.value_size) <= kWidestToSumBias};
  for (const int columns : {128, 64, 48, 32}) {
    Shapes untiled;
    for (const int stages : {4, 3, 2}) {
      shape.tile_columns = columns, shape.stages = stages;
      shape = completed(shape, problem);
      shape.owns_queries = int{shape.pass == Pass::kAll && shape.line == 0 &&
                               problem.shape.keys > 0 && problem.shape.keys <= shape.tile_rows()};
      const bool is_box = shape.run_columns == columns && shape.line == 0 && !shape.paired;
      shape.bias_bytes = is_box ? problem.bias_bytes : 0;
      if (!fits(shape)) shape.bias_bytes = 0;
      if (fits(shape)) (shape.bias_bytes > 0 ? shapes : untiled).push_back(shape);
    }
    shapes.insert(shapes.end(), untiled.begin(), untiled.end());
  }
}

// Roughly how many columns a row meets: under a mask, half of them.
bool meets_at_most(const BackwardProblem& problem, Pass pass, i64 most) {
  const i64 columns = problem.shape_by(is_by_key(pass)).keys;
  return problem.rows() >= kManyRows && columns <= (problem.masked() ? 2 * most : most);
}

bool has_few_keys(const BackwardProblem& problem, i64 most) {
  const bool narrow_band = problem.rows() >= kManyRows && problem.band && *problem.band <= most;
  return narrow_band || meets_at_most(problem, Pass::kQuery, most);
}

// The shares of the keys that the longest and the average row meet. They are 0 if they are unknown.
struct Reach {
  double band, kept;
};
Reach reach_of(const BackwardProblem& problem) {
  if (!problem.masked()) return {1, 1};
  const double band = std::min(
      1.0, static_cast<double>(problem.band.value_or(0)) / static_cast<double>(problem.shape.keys));
  return {band, band * (1 - band / 2)};
}

// In a fixed order nothing is split, and the longest task may start last. So a multiprocessor's
// work must be many times a task's, and a few times that of one whose keys meet every query.
bool suits_fixed_order(const BackwardProblem& problem) {
  constexpr double kUsualTasks = 10, kLongestTasks = 3;
  const auto [band, kept] = reach_of(problem);
  const double tasks =
      static_cast<double>(problem.key_batches * problem.key_heads * problem.shape.keys) / kTall;
  return tasks * kept / problem.target.multiprocessors >=
         std::max(kUsualTasks * band, kLongestTasks);
}

// Of shapes for all gradients, those to take. None, if two launches would do better.
Shapes for_all_gradients(const BackwardProblem& problem, Shapes shapes) {
  if (problem.deterministic && !suits_fixed_order(problem)) return {};
  const bool long_rows = problem.masked()
                             ? problem.band.value_or(0) > widest_band_to_relay(problem.head_size)
                             : problem.shape.keys > most_keys_to_relay(problem.head_size);
  const bool relays = shapes.front().relays && (problem.deterministic || !long_rows);
  std::erase_if(shapes, [&](const BackwardShape& shape) { return shape.relays != relays; });
  const bool pays_sooner =
      relays && !problem.deterministic && (problem.masked() || problem.derives_score);
  const i64 too_few = (pays_sooner ? too_few_keys_to_relay : too_few_keys)(problem.head_size);
  // Small tiles would spend more on adding up the query's gradient than two matmuls cost.
  if (has_few_keys(problem, too_few) || has_fine_rows(problem, Pass::kAll)) return {};
  return shapes;
}

bool has_long_rows(const BackwardProblem& problem) {
  constexpr i64 kLong = 2048;
  const i64 keys = problem.masked() ? problem.band.value_or(0) : problem.shape.keys;
  return problem.is_long() && std::min(problem.shape.queries, keys) >= kLong &&
         problem.grain.line == 0;
}

bool can_store(const BackwardProblem& problem, const BackwardShape& shape) {
  return !is_wide(problem) && shape.line == 0 && !problem.has_ends && problem.captured_count == 0 &&
         problem.key_batches == problem.shape.batches && streams_per_round(problem, shape) > 0;
}

// Narrow heads make the scores' gradients again about as fast as memory gives them back. A round
// must outlast its launches, and give each multiprocessor most of what its longest task takes.
bool storing_pays(const BackwardProblem& problem, const BackwardShape& shape) {
  constexpr int kWidestToRepeat = 256;  // Both head sizes together.
  constexpr double kFewestPairs = 1 << 24, kLeastLoad = 0.7;
  if (problem.head_size + problem.value_size <= kWidestToRepeat || !problem.is_long() ||
      has_fine_rows(problem, shape.pass)) {
    return false;
  }
  const auto [band, kept] = reach_of(problem);
  const auto rows = static_cast<double>(streams_per_round(problem, shape) *
                                        problem.heads_per_key_head() * problem.shape.queries);
  const double tasks_each = rows / FromScoresShape::kQueries / problem.target.multiprocessors;
  // An unknown mask may be one of short documents.
  constexpr double kFewKeys = 256;
  const double keys_each = band > 0 ? kept * static_cast<double>(problem.shape.keys) : kFewKeys;
  return rows * keys_each >= kFewestPairs && tasks_each * kept >= kLeastLoad * band;
}

class Backwards final : public BackwardKernels {
  const char* header() const override { return "kernels/backward/kernel.cuh"; }

  bool trades_registers() const override { return true; }
  std::span<const int> heights() const override { return kHeights; }

  Shapes candidates(const BackwardProblem& problem, Pass pass, int height) const override {
    Shapes shapes;
    BackwardShape shape{};
    shape.pass = pass, shape.warpgroups = height / kWarpgroupRows;
    if (pass == Pass::kAll && !is_wide(problem)) {
      BackwardShape relaying = shape;
      relaying.relays = true, relaying.in_order = problem.deterministic;
      add_those_that_fit(problem, relaying, shapes);
    }
    if (!is_wide(problem)) add_those_that_fit(problem, shape, shapes);
    const bool pairs_help = pass == Pass::kKeyAndValue || pass == Pass::kStoring
                                ? problem.head_size + problem.value_size > kWidestResult
                                : is_wide(problem) && !is_by_key(pass);
    if (height == kLow && pairs_help) {
      shape.warpgroups = 2, shape.paired = true;
      add_those_that_fit(problem, shape, shapes);
    }
    if (pass == Pass::kStoring) {
      std::erase_if(shapes, [&](const BackwardShape& one) { return !can_store(problem, one); });
    }
    return shapes;
  }

  Shapes by_rule(const BackwardProblem& problem, Pass pass) const override {
    const auto of_height = [&](int height) {
      return with_bias_tiles(deepest_shapes(problem, pass, height));
    };
    auto tall = of_height(kTall), low = of_height(kLow);
    if (pass == Pass::kAll) {
      if (!low.empty() && low.front().owns_queries != 0) return low;
      return tall.empty() || tall.front().owns_queries != 0 ? tall
                                                            : for_all_gradients(problem, tall);
    }
    if (pass == Pass::kStoring) {
      const auto& shapes = tall.empty() ? low : tall;
      return !shapes.empty() && storing_pays(problem, shapes.front()) ? shapes : Shapes{};
    }
    if (tall.empty()) return low;
    if (pass == Pass::kSums) {
      if (auto tallest = of_height(kTallest); has_long_rows(problem) && !tallest.empty()) {
        tall.insert(tall.begin(), tallest.front());
      }
      return tall;
    }
    if (pass == Pass::kBias) return problem.shape.keys <= kLow && !low.empty() ? low : tall;
    const bool few_rows =
        has_fine_rows(problem, pass) || problem.shape_by(is_by_key(pass)).queries <= kLow;
    // Wide heads leave no room for two blocks.
    if (few_rows && !low.empty() && low.front().tile_columns == kLow) return low;
    if (meets_at_most(problem, pass, kOneWideTile)) return {tall.back()};
    // With narrow heads, low tiles cost little, and so pay wherever they skip more.
    const bool half_empty = ceil_div<i64>(problem.shape.keys, kLow) % 2 == 1;
    const bool skip_more = problem.masked() ? problem.band && *problem.band <= 2 * kOneWideTile &&
                                                  problem.grain.line == 0
                                            : half_empty;
    const bool few_keys = has_few_keys(problem, too_few_keys(problem.head_size));
    return few_keys && problem.head_size <= kSlabColumns && skip_more && !low.empty() ? low : tall;
  }

  void add_tensors(BackwardParams& params, const BackwardShape& shape,
                   const Tensors& tensors) const override {
    params.row_products = tensor_map(tensors.rows[0], shape.order().run_rows());
    params.row_values = tensor_map(tensors.rows[1], shape.order().run_rows());
    params.column_products = tensor_map(tensors.columns[0], shape.run_columns);
    params.column_values = tensor_map(tensors.columns[1], shape.run_columns);
    if (shape.bias_bytes > 0) {
      params.bias = bias_map(tensors.bias, shape.tile_rows(), shape.tile_columns);
    }
    if (!shape.stages_output()) return;
    params.d_products_map = tensor_map(tensors.d_products, kWarpRows);
    params.d_value_map = tensor_map(tensors.d_value, kWarpRows);
  }
};
constexpr Backwards kBackwards;

}  // namespace

const BackwardKernels& backward_kernels() { return kBackwards; }

}  // namespace foveate::cuda::hopper
