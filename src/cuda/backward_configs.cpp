#include <algorithm>
#include <array>
#include <tuple>

#include "src/cuda/configs.h"
#include "src/cuda/fine_tiles.h"
#include "src/cuda/tensor_maps.h"

namespace foveate::cuda {
namespace {

using Passes = std::vector<std::vector<BackwardShape>>;

constexpr int kMostStages = 4;
constexpr i64 kManyRows = 1 << 16;  // In a smaller launch, fewer compilations matter more.
constexpr std::array<std::string_view, 6> kPassNames = {"sums", "dq", "dk", "dv", "dkv", "dqkv"};

struct Problem {
  const Attention& call;
  const Backward& backward;
  const Target& target;

  bool portable() const { return is_portable(call, target); }
  // Of a tile, tallest first.
  std::vector<int> heights() const {
    return portable() ? std::vector{128, 64, 32} : std::vector{128, 64};
  }
};

BackwardShape shape_for(const Problem& problem, Pass pass, int height, int columns, int stages) {
  const auto& [call, backward, target] = problem;
  const bool by_key = is_by_key(pass);
  const bool aligned = std::ranges::all_of(
      std::array{backward.d_query, backward.d_key, backward.d_value}, tma_can_store);
  // Sums along diagonals take the columns to be consecutive.
  const bool sums = backward.captured_count > 0 && (pass == Pass::kQuery || pass == Pass::kAll);
  // Both of the keys' gradients in one launch leave nothing to gain from slices.
  const bool of_products = pass == Pass::kQuery || pass == Pass::kKey;
  const int sliced =
      pass == Pass::kValue ? call.value_size() : (of_products ? call.head_size() : 1);
  const WarpGrid warps =
      problem.portable() ? warps_for(call.query.dtype, sliced, height / kWarpRows) : WarpGrid{};
  const int multiple = 16 * std::max(warps.slices, 1);
  return {pass,
          warps.portable() ? 0 : height / kWarpgroupRows,
          columns,
          sums ? columns : run_for(by_key ? call.grain.transposed() : call.grain, columns),
          sums || height <= kWarpgroupRows
              ? 0
              : line_for(call.grain, backward.side(by_key).shape.queries),
          stages,
          round_up(call.head_size(), multiple),
          round_up(call.value_size(), multiple),
          int{backward.plain_score},
          int{call.dropout.has_value()},
          int{sums && backward.deterministic},
          int{aligned},
          warps};
}

bool fits(const BackwardShape& shape, const Target& target) {
  // A function's values need registers too.
  const int beside_tiles = shape.plain_score != 0 || shape.by_key() ? 32 : 64;
  if (shape.tile_columns > shape.tile_rows()) return false;
  if (const WarpGrid& warps = shape.warps; warps.portable()) {
    const int operands = warps.element_bytes == 4 ? 32 + shape.tile_columns : 16;
    return shape.stages <= 2 && shape.threads() <= kMostPortableThreads &&
           shape.shared_bytes() <= target.shared_bytes &&
           shape.tile_registers() + operands + beside_tiles <= 256;
  }
  // With all gradients in one launch, a step's share of the query's is one patch for each warp.
  const bool one_patch_each = shape.warpgroups == 2 && shape.tile_columns % kSlabColumns == 0 &&
                              shape.tile_columns * shape.slabs() == shape.tile_rows();
  return shape.stages >= 2 && (shape.pass != Pass::kAll || one_patch_each) &&
         shape.shared_bytes() <= shape.shared_budget() &&
         shape.tile_registers() + beside_tiles <= shape.consumer_registers();
}

// Those that fit, widest first, each with as many stages as fit, up to `most_stages`.
std::vector<BackwardShape> backward_shapes(const Problem& problem, Pass pass, int height,
                                           int most_stages = kMostStages) {
  std::vector<BackwardShape> shapes;
  for (const int columns :
       problem.portable() ? std::array{128, 64, 32, 16} : std::array{128, 64, 48, 32}) {
    for (int stages = most_stages; stages > 0; --stages) {
      const BackwardShape shape = shape_for(problem, pass, height, columns, stages);
      if (!fits(shape, problem.target)) continue;
      shapes.push_back(shape);
      break;
    }
  }
  return shapes;
}

// The ways to get all gradients, with the fewest matmuls first.
std::vector<std::vector<Pass>> routes_for(const Backward& backward) {
  using enum Pass;
  std::vector<std::vector<Pass>> routes{{kAll}, {kKeyAndValue, kQuery}, {kValue, kKey, kQuery}};
  if (backward.deterministic) routes.erase(routes.begin());
  return routes;
}

std::vector<BackwardShape> all_shapes(const Problem& problem, Pass pass,
                                      int most_stages = kMostStages) {
  std::vector<BackwardShape> shapes;
  for (const int height : problem.heights()) {
    std::ranges::copy(backward_shapes(problem, pass, height, most_stages),
                      std::back_inserter(shapes));
  }
  return shapes;
}

std::string kernel_name(const Passes& passes) {
  std::vector<std::string> names;
  for (const auto& shapes : passes) names.push_back(name_of(shapes.front()));
  return join(names, " + ");
}

bool is_complete(const Passes& passes) {
  return std::ranges::none_of(passes, &std::vector<BackwardShape>::empty);
}

// Each route's widest or narrowest shapes, for each height of tile.
std::vector<std::string> extreme_kernels(const Problem& problem, bool widest) {
  std::vector<std::string> names;
  for (const std::vector<Pass>& route : routes_for(problem.backward)) {
    for (const int height : problem.heights()) {
      Passes passes;
      for (const Pass pass : route) {
        passes.push_back(backward_shapes(problem, pass, height));
        if (!widest) std::ranges::reverse(passes.back());
      }
      if (is_complete(passes)) names.push_back(kernel_name(passes));
    }
  }
  return names;
}

int stages_in(std::string_view name) {
  return std::min(name.empty() ? 0 : name.back() - '0', kMostStages);
}

Passes passes_named(const Problem& problem, const std::string& kernel) {
  const auto& [call, backward, target] = problem;
  const std::vector<std::string_view> names = split(kernel, '+');
  for (const std::vector<Pass>& route : routes_for(backward)) {
    if (route.size() != names.size()) continue;
    Passes passes;
    for (const Pass pass : route) {
      const std::string_view wanted = names[passes.size()];
      std::erase_if(passes.emplace_back(all_shapes(problem, pass, stages_in(wanted))),
                    [&](const BackwardShape& shape) { return name_of(shape) != wanted; });
    }
    if (is_complete(passes)) return passes;
  }
  throw unknown_config(call, feasible_kernels(call, backward, target));
}

bool has_fine_rows(const Problem& problem, Pass pass) {
  const auto& [call, backward, target] = problem;
  const bool by_key = is_by_key(pass);
  const bool has_patches =
      backward.captured_count == 0 && line_for(call.grain, backward.side(by_key).shape.queries) > 0;
  return is_fine(by_key ? call.grain.keys : call.grain.queries) && !has_patches;
}

// Roughly how many columns a row meets.
bool meets_at_most(const Problem& problem, Pass pass, i64 most) {
  const i64 columns = problem.backward.side(is_by_key(pass)).shape.keys;
  return problem.call.rows() >= kManyRows && columns <= (problem.call.masked() ? 2 * most : most);
}

// Clearing and rounding the query's sums must be paid for by many keys. They take whole slabs.
bool has_few_keys(const Problem& problem) {
  const Attention& call = problem.call;
  const int size = call.head_size();
  const i64 few = size <= kSlabColumns ? 384 : size <= 80 ? 2048 : size <= 96 ? 1024 : 640;
  if (meets_at_most(problem, Pass::kQuery, few)) return true;
  return call.rows() >= kManyRows && call.sample_mask().band.value_or(few + 1) <= few;
}

std::vector<BackwardShape> hopper_shapes_by_rule(const Problem& problem, Pass pass) {
  const Attention& call = problem.call;
  const bool few_keys = has_few_keys(problem);
  if (pass == Pass::kAll && few_keys) return {};
  if (has_fine_rows(problem, pass)) {
    // Small tiles would spend more on adding up the query's gradient than two matmuls cost.
    auto shapes = backward_shapes(problem, pass, kWarpgroupRows);
    if (pass == Pass::kAll) return shapes;
    // Wide heads leave no room for two blocks.
    if (!shapes.empty() && shapes.front().tile_columns == kWarpgroupRows) return shapes;
  }
  auto shapes = backward_shapes(problem, pass, 2 * kWarpgroupRows);
  // Wide tiles would be mostly padding or masked.
  if (pass != Pass::kAll && !shapes.empty() && meets_at_most(problem, pass, 128)) {
    return {shapes.back()};
  }
  // With narrow heads, low tiles cost little, and so pay wherever they skip more.
  const bool half_empty = ceil_div<i64>(call.shape.keys, kWarpgroupRows) % 2 == 1;
  const bool skip_more = call.masked() ? call.grain.line == 0 : half_empty;
  if (few_keys && call.head_size() <= kSlabColumns && skip_more) {
    auto low = backward_shapes(problem, pass, kWarpgroupRows);
    if (!low.empty()) return low;
  }
  return shapes;
}

// The largest tiles first. Launches are joined only if that leaves them 32 columns.
std::vector<BackwardShape> portable_shapes_by_rule(const Problem& problem, Pass pass) {
  // In fp32, registers run out. A head of 64 spills in low blocks, and all of a wider one's
  // gradients leave room for 32 columns, or past 96 for none.
  const int fp32_size = problem.call.query.dtype == DType::kFloat32 ? problem.call.head_size() : 0;
  if (pass == Pass::kAll && fp32_size > 96) return {};
  const int columns = pass == Pass::kAll && fp32_size > 64 ? 32 : 64;
  // Where two low blocks share a multiprocessor, one works while the other waits at a barrier.
  const BackwardShape low = shape_for(problem, pass, kWarpgroupRows, columns, 2);
  const bool in_pairs =
      round_up(fp32_size, 16) != 64 && fits(low, problem.target) &&
      portable_blocks_per_sm(problem.target, low.threads(), low.shared_bytes()) > 1;
  const int tallest =
      in_pairs || has_fine_rows(problem, pass) ? kWarpgroupRows : 2 * kWarpgroupRows;
  std::vector<BackwardShape> shapes = all_shapes(problem, pass);
  std::erase_if(shapes, [&](const BackwardShape& shape) {
    return shape.tile_rows() > tallest || shape.tile_columns > kWarpgroupRows ||
           (pass >= Pass::kKeyAndValue && shape.tile_columns < 32);
  });
  std::ranges::sort(shapes, std::greater{}, [](const BackwardShape& shape) {
    return std::tuple{std::min(shape.tile_columns, 32) * shape.tile_rows(), shape.tile_rows(),
                      shape.tile_columns};
  });
  return shapes;
}

Passes passes_by_rule(const Problem& problem) {
  const Backward& backward = problem.backward;
  const auto shapes_for = [&](Pass pass) {
    return (problem.portable() ? portable_shapes_by_rule : hopper_shapes_by_rule)(problem, pass);
  };
  Passes passes;
  for (const std::vector<Pass>& route : routes_for(backward)) {
    passes.clear();
    std::ranges::transform(route, std::back_inserter(passes), shapes_for);
    if (is_complete(passes)) break;
  }
  return passes;
}

}  // namespace

std::string name_of(const BackwardShape& shape) {
  return concat(
      kPassNames[static_cast<int>(shape.pass)], "-", shape.tile_rows(), "x", shape.tile_columns,
      shape.warps.portable() ? concat("-w", shape.threads() / 32) : "", "-s", shape.stages);
}

bool names_backward(std::string_view config) {
  return std::ranges::count(kPassNames, config.substr(0, config.find('-'))) > 0;
}

std::vector<std::string> feasible_kernels(const Attention& call, const Backward& backward,
                                          const Target& target) {
  std::vector<std::string> names = extreme_kernels({call, backward, target}, true);
  for (const std::string& name : extreme_kernels({call, backward, target}, false)) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

Passes passes_to_try(const Attention& call, const Backward& backward, const tune::Config& config,
                     const Target& target) {
  const Problem problem{call, backward, target};
  return config.kernel.empty() ? passes_by_rule(problem) : passes_named(problem, config.kernel);
}

std::vector<BackwardShape> sums_to_try(const Attention& call, const Backward& backward,
                                       const Target& target) {
  const Problem problem{call, backward, target};
  return problem.portable() ? portable_shapes_by_rule(problem, Pass::kSums)
                            : backward_shapes(problem, Pass::kSums, 2 * kWarpgroupRows);
}

tune::Alternatives alternatives_to(const tune::Config& config, const Attention& call,
                                   const Backward& backward, const Target& target) {
  const Problem problem{call, backward, target};
  tune::Alternatives others{extreme_kernels(problem, true), extreme_kernels(problem, false)};
  if (config.kernel.empty()) return others;
  const Passes chosen = passes_named(problem, config.kernel);
  for (std::size_t launch = 0; launch < chosen.size(); ++launch) {
    Passes other = chosen;
    for (const BackwardShape& shape : all_shapes(problem, chosen[launch].front().pass)) {
      other[launch] = {shape};
      others.neighbours.push_back(kernel_name(other));
    }
  }
  others.knobs = {.splits = {1}, .tiles = {1, 4}};
  if (call.masked()) others.knobs.group = {1, 4, 16};
  return others;
}

}  // namespace foveate::cuda
