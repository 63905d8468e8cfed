#include <algorithm>

#include "src/common/text.h"
#include "src/cuda/forward.h"
#include "src/cuda/narrowing.h"
#include "src/cuda/shapes.h"

namespace foveate::cuda {
namespace {

std::vector<std::string> feasible_kernels(const ForwardProblem& problem) {
  std::vector<std::string> names;
  for (const ForwardShape& shape : problem.family->forward.candidates(problem)) {
    names.push_back(name_of(shape));
  }
  return names;
}

ForwardShape shape_named(const ForwardProblem& problem, const std::string& name) {
  for (const ForwardShape& shape : problem.family->forward.candidates(problem)) {
    if (name_of(shape) == name) return shape;
  }
  throw unknown_config(problem.config, feasible_kernels(problem));
}

int workers_for(const ForwardProblem& problem, const ForwardShape& shape) {
  return problem.target.multiprocessors * shape.blocks_per_sm;
}

Schedule schedule_for(const ForwardProblem& problem, const ForwardShape& shape,
                      const tune::Config& config) {
  return schedule_tasks(problem, shape, workers_for(problem, shape), problem.target.cache_bytes,
                        {config.splits, config.group});
}

bool can_split(const ForwardProblem& problem, const ForwardShape& shape) {
  return problem.may_split() && shape.cluster == 1 && !shape.is_cut;
}

std::vector<ForwardShape> shapes_to_try(const ForwardProblem& problem, const tune::Config& config) {
  const bool few_rows = config.splits > 1 || wants_few_rows(problem);
  std::vector<ForwardShape> shapes = config.kernel.empty()
                                         ? problem.family->forward.by_rule(problem, few_rows)
                                         : std::vector{shape_named(problem, config.kernel)};
  if (config.splits > 1 && !can_split(problem, shapes.front())) {
    throw ValueError(concat("splits is ", config.splits,
                            " but must be 1 in a cluster, for cut tiles, in forward mode, and for "
                            "SeerAttention's targets"));
  }
  for (ForwardShape& shape : shapes) {
    shape.splits = !shape.is_low() && can_split(problem, shape);
    if (shape.splits) shape.splits = schedule_for(problem, shape, config).splits > 1;
  }
  return shapes;
}

}  // namespace

ForwardLaunch make_launch(const ForwardProblem& problem, const tune::Config& config) {
  ForwardLaunch launch;
  launch.family = problem.family;
  launch.module = forward_module(problem, shapes_to_try(problem, config), config);
  const ForwardShape& shape = launch.module->shape;
  launch.config = config.with_kernel(name_of(shape));
  if (shape.eight_bits) {
    launch.narrowing =
        narrowing_module(problem.target, problem.dtype, narrowing_for(problem, shape));
  }

  const int workers = workers_for(problem, shape);
  const Schedule schedule = schedule_for(problem, shape, config);
  int tiles = problem.pools() ? 0 : problem.family->tiles_per_block(config.tiles);
  // A cluster's blocks must keep to neighbouring tasks, so they draw none.
  if (shape.cluster > 1 && tiles == 0) {
    tiles = static_cast<int>(ceil_div<i64>(schedule.tasks, workers));
  }
  ScratchLayout& scratch = launch.scratch;
  launch.walk = lay_out_walk({.programs = problem.programs,
                              .shape = problem.shape,
                              .schedule = schedule,
                              .rows = shape.order(),
                              .tile_keys = shape.tile_keys,
                              .run_keys = shape.run_keys,
                              .workers = workers,
                              .tiles_per_block = tiles,
                              .has_mask_bits = problem.has_mask_bits,
                              .ends_maps = shape.has_ends && !shape.warps.portable(),
                              .band = problem.band,
                              .has_diagonal = !problem.grain.loose_ends,
                              .in_step = problem.in_step},
                             scratch);
  launch.splits = reserve_splits(scratch, problem.rows(), schedule.splits, problem.value_size);
  if (problem.may_hide_pages && !problem.in_step) {
    launch.seen_pages =
        scratch.reserve<int>(problem.requests * (problem.shape.keys / problem.page_size));
  }
  if (problem.pools()) {
    const i64 cells =
        round_up<i64>((problem.shape.keys + shape.tile_keys) / shape.pooled_keys, kPooledAtOnce);
    launch.cells_per_warp = static_cast<int>(cells);
    launch.pooled_cells = scratch.reserve<float>(cells * launch.walk.blocks * shape.tile_rows());
  }
  return launch;
}

tune::Alternatives alternatives_to(const tune::Config& config, const ForwardProblem& problem) {
  const ForwardKernels& kernels = problem.family->forward;
  const bool few_rows = wants_few_rows(problem);
  tune::Alternatives others;
  for (const ForwardShape& shape : kernels.candidates(problem)) {
    const bool mostly_padding =
        shape.tile_rows() - kWarpgroupRows >= shape.heads * problem.shape.queries;
    if (mostly_padding) continue;
    (kernels.is_last_resort(shape, few_rows) ? others.smaller : others.kernels)
        .push_back(name_of(shape));
  }
  if (config.kernel.empty()) return others;
  const ForwardShape shape = shape_named(problem, config.kernel);
  if (problem.masked()) others.knobs.group = {1, 4, 16};
  if (problem.pools()) return others;  // Each thread block has scratch of its own.
  others.knobs.tiles = {1, 4};
  if (!shape.trades_registers()) others.knobs.max_registers = {kRegistersForThreeWarpgroups};
  // More would only cost scratch.
  constexpr i64 kMostTasksPerSm = 16, kMostSplits = 256;
  const i64 tasks = ceil_div<i64>(problem.rows(), kWarpgroupRows);
  const i64 most = std::min({kMostTasksPerSm * problem.target.multiprocessors / tasks,
                             problem.shape.keys / shape.tile_keys, kMostSplits});
  for (int splits = 1; can_split(problem, shape) && splits <= most;
       splits += std::max(1, splits / 2)) {
    others.knobs.splits.push_back(splits);
  }
  return others;
}

Explanation describe(const ForwardLaunch& launch, const ForwardProblem& problem) {
  const ForwardShape& shape = launch.module->shape;
  const jit::Resources& resources = launch.module->resources;
  return {.backend = launch.family->name,
          .config = name_of(launch.config),
          .configs = feasible_kernels(problem),
          .tile_queries = shape.tile_queries(),
          .tile_keys = shape.run_keys,
          .packed_heads = launch.walk.schedule.packed_heads,
          .splits = launch.walk.schedule.splits,
          .registers = shape.trades_registers() ? shape.consumer_registers() : resources.registers,
          .spilled_bytes = resources.spilled_bytes,
          .shared_bytes = shape.shared_bytes(),
          .serialized_matmuls = resources.serialized_matmuls,
          .source = launch.module->source,
          .grid_line = shape.line,
          .why_config = launch.why_config,
          .precision = shape.eight_bits ? Precision::kFp8 : Precision::kInputs};
}

}  // namespace foveate::cuda
