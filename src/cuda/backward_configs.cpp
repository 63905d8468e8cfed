#include <algorithm>
#include <array>

#include "src/cuda/configs.h"
#include "src/cuda/fine_tiles.h"
#include "src/cuda/tensor_maps.h"

namespace foveate::cuda {
namespace {

using Passes = std::vector<std::vector<BackwardShape>>;

constexpr std::array<std::string_view, 5> kPassNames = {"dq", "dk", "dv", "dkv", "dqkv"};

// Those that fit, widest first, each with as many stages as fit.
std::vector<BackwardShape> backward_shapes(const Attention& call, const Backward& backward,
                                           Pass pass, int warpgroups) {
  const i64 column_grain = pass == Pass::kQuery ? call.grain.keys : call.grain.queries;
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
      // With all gradients in one launch, a step's share of the query's must be two patches.
      const bool two_patches =
          warpgroups == 2 && columns % kSlabColumns == 0 &&
          columns * round_up(shape.head_size, kSlabColumns) == 2 * kPatchEntries;
      if ((pass != Pass::kAll || two_patches) && columns <= shape.tile_rows() &&
          shape.shared_bytes() <= shape.shared_budget() &&
          shape.tile_registers() + beside_tiles <= shape.consumer_registers()) {
        shapes.push_back(shape);
        break;
      }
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

std::vector<BackwardShape> all_shapes(const Attention& call, const Backward& backward, Pass pass) {
  std::vector<BackwardShape> shapes = backward_shapes(call, backward, pass, 2);
  std::ranges::copy(backward_shapes(call, backward, pass, 1), std::back_inserter(shapes));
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
std::vector<std::string> extreme_kernels(const Attention& call, const Backward& backward,
                                         bool widest) {
  std::vector<std::string> names;
  for (const std::vector<Pass>& route : routes_for(backward)) {
    for (const int warpgroups : {2, 1}) {
      Passes passes;
      for (const Pass pass : route) {
        passes.push_back(backward_shapes(call, backward, pass, warpgroups));
        if (!widest) std::ranges::reverse(passes.back());
      }
      if (is_complete(passes)) names.push_back(kernel_name(passes));
    }
  }
  return names;
}

Passes passes_named(const Attention& call, const Backward& backward, const std::string& kernel) {
  const std::vector<std::string_view> names = split(kernel, '+');
  for (const std::vector<Pass>& route : routes_for(backward)) {
    if (route.size() != names.size()) continue;
    Passes passes;
    for (const Pass pass : route) {
      const std::string_view wanted = names[passes.size()];
      std::erase_if(passes.emplace_back(all_shapes(call, backward, pass)),
                    [&](const BackwardShape& shape) { return name_of(shape) != wanted; });
    }
    if (is_complete(passes)) return passes;
  }
  throw unknown_config(call, feasible_kernels(call, backward));
}

Passes passes_by_rule(const Attention& call, const Backward& backward) {
  const auto has_fine_rows = [&](Pass pass) {
    const bool by_key = pass != Pass::kQuery;
    const bool has_patches = backward.captured_count == 0 &&
                             line_for(call.grain, backward.side(by_key).shape.queries) > 0;
    return is_fine(by_key ? call.grain.keys : call.grain.queries) && !has_patches;
  };
  // Roughly how many columns a row meets. In a small launch, fewer compilations matter more.
  const auto meets_at_most = [&](Pass pass, i64 most) {
    constexpr i64 kManyRows = 1 << 16;
    const i64 columns = backward.side(pass != Pass::kQuery).shape.keys;
    return call.rows() >= kManyRows && columns <= (call.masked() ? 2 * most : most);
  };
  const auto shapes_for = [&](Pass pass) -> std::vector<BackwardShape> {
    // Clearing and rounding the query's sums must be paid for by many keys.
    const i64 few_keys = call.head_size() > kSlabColumns ? 512 : 256;
    if (pass == Pass::kAll && meets_at_most(Pass::kQuery, few_keys)) return {};
    if (has_fine_rows(pass)) {
      // Small tiles would spend more on adding up the query's gradient than two matmuls cost.
      auto shapes = backward_shapes(call, backward, pass, 1);
      if (pass == Pass::kAll) return shapes;
      // Wide heads leave no room for two blocks.
      if (!shapes.empty() && shapes.front().tile_columns == kWarpgroupRows) return shapes;
    }
    auto shapes = backward_shapes(call, backward, pass, 2);
    // Wide tiles would be mostly padding or masked.
    if (pass != Pass::kAll && !shapes.empty() && meets_at_most(pass, 128)) return {shapes.back()};
    return shapes;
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
  return concat(kPassNames[static_cast<int>(shape.pass)], "-", shape.tile_rows(), "x",
                shape.tile_columns, "-s", shape.stages);
}

bool names_backward(std::string_view config) {
  return std::ranges::count(kPassNames, config.substr(0, config.find('-'))) > 0;
}

std::vector<std::string> feasible_kernels(const Attention& call, const Backward& backward) {
  std::vector<std::string> names = extreme_kernels(call, backward, true);
  for (const std::string& name : extreme_kernels(call, backward, false)) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

Passes passes_to_try(const Attention& call, const Backward& backward, const tune::Config& config) {
  return config.kernel.empty() ? passes_by_rule(call, backward)
                               : passes_named(call, backward, config.kernel);
}

tune::Alternatives alternatives_to(const tune::Config& config, const Attention& call,
                                   const Backward& backward) {
  tune::Alternatives others{extreme_kernels(call, backward, true),
                            extreme_kernels(call, backward, false)};
  if (config.kernel.empty()) return others;
  const Passes chosen = passes_named(call, backward, config.kernel);
  for (std::size_t launch = 0; launch < chosen.size(); ++launch) {
    Passes other = chosen;
    for (const BackwardShape& shape : all_shapes(call, backward, chosen[launch].front().pass)) {
      other[launch] = {shape};
      others.neighbours.push_back(kernel_name(other));
    }
  }
  others.knobs = {.splits = {1}, .tiles = {1, 4}};
  if (call.masked()) others.knobs.group = {1, 4, 16};
  return others;
}

}  // namespace foveate::cuda
