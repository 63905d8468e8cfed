#include <algorithm>

#include "src/common/text.h"
#include "src/cuda/backward.h"
#include "src/cuda/shapes.h"

namespace foveate::cuda {
namespace {

// For each launch, its shape and then any to fall back on.
using Passes = std::vector<std::vector<BackwardShape>>;

// The ways to get all gradients, with the fewest matmuls first.
std::vector<std::vector<Pass>> routes() {
  using enum Pass;
  return {{kAll}, {kStoring}, {kKeyAndValue, kQuery}, {kValue, kKey, kQuery}};
}

std::string kernel_name(const Passes& passes) {
  std::string name;
  for (const auto& shapes : passes) {
    if (shapes.front().sums_bias()) continue;  // It is not tuned.
    name += (name.empty() ? "" : " + ") + name_of(shapes.front());
  }
  return name;
}

bool is_complete(const Passes& passes) {
  return std::ranges::none_of(passes, &std::vector<BackwardShape>::empty);
}

// Each route's widest or narrowest shapes, for each height of tile.
std::vector<std::string> extreme_kernels(const BackwardProblem& problem, bool widest) {
  std::vector<std::string> names;
  for (const std::vector<Pass>& route : routes()) {
    for (const int height : problem.family->backward.heights()) {
      Passes passes;
      for (const Pass pass : route) {
        passes.push_back(deepest_shapes(problem, pass, height));
        if (!widest) std::ranges::reverse(passes.back());
      }
      if (is_complete(passes)) names.push_back(kernel_name(passes));
    }
  }
  return names;
}

Passes passes_by_rule(const BackwardProblem& problem) {
  Passes passes;
  for (const std::vector<Pass>& route : routes()) {
    passes.clear();
    for (const Pass pass : route) passes.push_back(problem.family->backward.by_rule(problem, pass));
    if (is_complete(passes)) break;
  }
  return passes;
}

std::vector<std::string> feasible_kernels(const BackwardProblem& problem) {
  std::vector<std::string> names = extreme_kernels(problem, true),
                           others = extreme_kernels(problem, false);
  others.push_back(kernel_name(passes_by_rule(problem)));
  for (const std::string& name : others) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

// One, or none.
std::vector<BackwardShape> shapes_named(const BackwardProblem& problem, Pass pass,
                                        std::string_view name) {
  for (const int height : problem.family->backward.heights()) {
    for (const BackwardShape& shape : allowed_shapes(problem, pass, height)) {
      if (name_of(shape) == name) return {shape};
    }
  }
  return {};
}

Passes passes_named(const BackwardProblem& problem, const std::string& kernel) {
  const std::vector<std::string_view> names = split(kernel, '+');
  for (const std::vector<Pass>& route : routes()) {
    if (route.size() != names.size()) continue;
    Passes passes;
    for (const Pass pass : route) {
      passes.push_back(shapes_named(problem, pass, names[passes.size()]));
    }
    if (is_complete(passes)) return passes;
  }
  throw unknown_config(problem.config, feasible_kernels(problem));
}

int workers_for(const BackwardProblem& problem, const BackwardShape& tile) {
  return problem.target.multiprocessors * tile.blocks_per_sm();
}

void lay_out(PassLaunch& launch, const BackwardProblem& problem, const tune::Config& config,
             ScratchLayout& scratch) {
  const BackwardShape& tile = launch.module->shape;
  if (tile.in_order && config.tiles > 0) {
    throw ValueError(concat("tiles is ", config.tiles, " but ", name_of(tile),
                            " takes none under deterministic algorithms"));
  }
  const int workers = workers_for(problem, tile);
  const auto [schedule, why_unsplit] =
      tile.sums_bias() ? PassSchedule{schedule_bias(problem, tile, workers), nullptr}
                       : schedule_pass(problem, tile, workers, problem.target.cache_bytes,
                                       {config.splits, config.group});
  launch.why_unsplit = why_unsplit;
  launch.walk = lay_out_walk(
      {problem.programs_by(tile.by_key()), problem.shape_by(tile.by_key()), schedule, tile.order(),
       tile.tile_columns, tile.run_columns, workers, problem.family->tiles_per_block(config.tiles),
       problem.has_mask_bits, tile.has_ends && !tile.warps.portable(), problem.band, tile.by_key(),
       !tile.makes_rows(), tile.owns_queries != 0, tile.in_order},
      scratch);
  launch.parts =
      scratch.reserve<float>(count_parts(schedule) * tile.tile_rows() * tile.gradient_columns());
}

// The launch that sums the doubtful rows has nothing to do in most calls, so it is not tuned.
tune::Config config_for_sums(const BackwardProblem& problem, const BackwardShape& tile) {
  tune::Config config{.splits = 1};
  if (!problem.family->persistent) {
    // A block for each tile would take long to find that it has no work.
    constexpr i64 kWaves = 4;
    config.tiles = static_cast<int>(
        ceil_div(problem.rows(), kWaves * tile.tile_rows() * workers_for(problem, tile)));
  }
  return config;
}

}  // namespace

BackwardLaunch make_launch(const BackwardProblem& problem, const tune::Config& config) {
  if (config.splits > 1) {
    throw ValueError(concat("splits is ", config.splits, " but must be 1 for the backward pass"));
  }
  Passes passes =
      config.kernel.empty() ? passes_by_rule(problem) : passes_named(problem, config.kernel);
  if (passes.front().front().leaves_bias != 0) {
    passes.push_back(problem.family->backward.by_rule(problem, Pass::kBias));
  }
  passes.push_back(problem.family->backward.by_rule(problem, Pass::kSums));
  const auto modules = backward_modules(problem, passes, config);
  passes.clear();
  for (const auto& module : modules->passes) passes.push_back({module->shape});

  BackwardLaunch launch;
  launch.family = problem.family;
  launch.config = config.with_kernel(kernel_name(passes));
  ScratchLayout& scratch = launch.scratch;
  const i64 streams = problem.shape.batches * problem.shape.heads;
  launch.terms_layout = {streams, problem.shape.queries};
  launch.terms = scratch.reserve<float>(launch.terms_layout.words());
  launch.sums.module = modules->sums;
  if (!problem.has_row_sums) {
    lay_out(launch.sums, problem, config_for_sums(problem, modules->sums->shape), scratch);
  }
  if (problem.adds_row_sums) return launch;

  if (const BackwardShape& first = passes.front().front(); first.sums_queries()) {
    launch.query_sums = scratch.reserve<float>(
        streams * round_up<i64>(problem.shape.queries, kWarpRows) * first.head_size);
  } else if (first.relays) {
    const i64 tiles = streams * ceil_div<i64>(problem.shape.queries, first.tile_columns);
    launch.query_sums = scratch.reserve<float>(tiles * first.tile_columns * first.head_size);
    launch.batons = scratch.reserve<Baton>(tiles);
  } else if (first.stores_scores()) {
    launch.stored_layout = stored_scores_of(problem, first);
    launch.from_scores = schedule_from_scores(problem, first, problem.target.multiprocessors,
                                              problem.target.cache_bytes);
    launch.stored_scores = scratch.reserve<u8>(count_streams(launch.from_scores) *
                                               launch.stored_layout.bytes_of_head());
  }
  if (problem.deterministic) launch.exact_sums = scratch.reserve<ExactSum>(problem.captured_count);
  for (const auto& module : modules->passes) {
    PassLaunch& pass =
        module->shape.sums_bias() ? launch.bias.emplace() : launch.passes.emplace_back();
    pass.module = module;
    lay_out(pass, problem, config, scratch);
  }
  return launch;
}

tune::Alternatives alternatives_to(const tune::Config& config, const BackwardProblem& problem) {
  tune::Alternatives others{extreme_kernels(problem, true), extreme_kernels(problem, false)};
  if (config.kernel.empty()) return others;
  const Passes chosen = passes_named(problem, config.kernel);
  for (std::size_t launch = 0; launch < chosen.size(); ++launch) {
    Passes other = chosen;
    for (const BackwardShape& shape : deepest_shapes(problem, chosen[launch].front().pass)) {
      other[launch] = {shape};
      others.neighbours.push_back(kernel_name(other));
    }
  }
  others.knobs = {.splits = {1}, .tiles = {1, 4}};
  if (problem.masked()) others.knobs.group = {1, 4, 16};
  return others;
}

Explanation describe(const BackwardLaunch& launch, const BackwardProblem& problem) {
  const PassLaunch& keys = launch.passes.front();
  const BackwardModule& queries = *launch.passes.back().module;
  const Schedule& schedule = keys.walk.schedule;
  Explanation found{.backend = launch.family->name,
                    .config = name_of(launch.config),
                    .configs = feasible_kernels(problem),
                    .tile_queries = queries.shape.tile_rows(),
                    .tile_keys = queries.shape.run_columns,
                    .splits = std::clamp(schedule.parts, schedule.tail_splits, kMostPieces),
                    .registers = launch.family->backward.trades_registers()
                                     ? queries.shape.consumer_registers()
                                     : queries.resources.registers,
                    .serialized_matmuls = launch.sums.module->resources.serialized_matmuls,
                    .why_unsplit = keys.why_unsplit == nullptr ? "" : keys.why_unsplit,
                    .grid_line = queries.shape.line,
                    .why_config = launch.why_config};
  std::vector<PassLaunch> all = launch.passes;
  if (launch.bias) all.push_back(*launch.bias);
  for (const PassLaunch& pass : all) add_kernel(*pass.module, found);
  return found;
}

}  // namespace foveate::cuda
