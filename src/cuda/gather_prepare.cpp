#include <limits>

#include "src/common/text.h"
#include "src/cuda/fields.h"
#include "src/cuda/gather.h"

namespace foveate::cuda {
namespace {

bool makes_gradients(GatherJob job) {
  return job == GatherJob::kDifferentiate || job == GatherJob::kDifferentiateScores;
}

bool may_split(const GatherProblem& problem) {
  return problem.job == GatherJob::kAttend && problem.has_output &&
         problem.source != SlotSource::kPages;
}

GatherShape shape_for(const GatherProblem& problem, GatherJob job, KeySums sums = KeySums::kFloat) {
  return problem.family->gather.laid_out(
      {job, problem.columns, problem.value_columns, problem.format, sums, problem.block_size > 0,
       problem.own_values, problem.source},
      problem.target, problem.dtype, problem.heads_per_group);
}

GatherShape main_shape(const GatherProblem& problem) {
  const bool measures = makes_gradients(problem.job) && problem.deterministic;
  return shape_for(problem, problem.job, measures ? KeySums::kMeasure : KeySums::kFloat);
}

int workers_for(const GatherProblem& problem, const GatherShape& shape) {
  return problem.target.multiprocessors * shape.blocks_per_sm();
}

// Dense decode has tasks for each part of the batch's keys, and as many parts as run at once.
GatherSchedule in_parts(GatherSchedule schedule, const GatherProblem& problem,
                        const GatherShape& shape) {
  const i64 members = schedule.tasks / problem.batches;
  const i64 steps = problem.deterministic ? 1 : std::max(ceil_div(problem.slots, kStepSlots), 1);
  schedule.parts = static_cast<int>(
      std::clamp<i64>(workers_for(problem, shape) / members, 1, problem.batches * steps));
  schedule.tasks = schedule.parts * members, schedule.slots_per_split = 0;
  return schedule;
}

// A union has no more keys than its sets together, so more queries never cost more steps.
int queries_in_task(const GatherProblem& problem, const GatherShape& shape) {
  if (!shape.unites) return 1;
  const int fit = shape.task_rows() / std::clamp(problem.heads_per_group, 1, shape.task_heads());
  return std::clamp(problem.queries, 1, std::min(fit, kMostUnitedQueries));
}

GatherSchedule schedule_for(const GatherProblem& problem, const GatherShape& shape,
                            int wished_splits) {
  const int head_blocks = ceil_div(problem.heads_per_group, shape.task_heads());
  const int task_queries = queries_in_task(problem, shape);
  const i64 tasks = problem.batches * ceil_div(problem.queries, task_queries) * problem.groups *
                    (shape.sums_heads() ? 1 : head_blocks);
  if (tasks * head_blocks > std::numeric_limits<int>::max()) {
    throw ValueError(
        concat("this call has ", tasks, " tiles of heads but must have fewer than 2^31"));
  }
  GatherSchedule schedule{
      problem.queries, problem.groups,          problem.heads_per_group, head_blocks, 1,
      problem.slots,   static_cast<u32>(tasks), shape.selects,           task_queries};
  if (shape.is_dense()) return in_parts(schedule, problem, shape);
  // Splitting the slots puts idle multiprocessors to work. It changes the rounding, so it must not
  // depend on the batch if the result may not.
  const int steps = ceil_div(problem.slots, kStepSlots);
  if (!may_split(problem) || problem.deterministic || steps == 0) return schedule;
  const int wanted =
      wished_splits > 0 ? wished_splits : choose_splits(tasks, steps, workers_for(problem, shape));
  if (wanted == 1) return schedule;
  schedule.slots_per_split = ceil_div(steps, wanted) * kStepSlots;
  schedule.splits = ceil_div(problem.slots, schedule.slots_per_split);
  schedule.tasks *= schedule.splits;
  return schedule;
}

}  // namespace

GatherLaunch make_launch(const GatherProblem& problem, const tune::Config& config) {
  const GatherShape shape = main_shape(problem);
  GatherLaunch launch;
  launch.family = problem.family;
  launch.config =
      config.with_kernel(tile_name(shape.task_rows(), shape.step_slots()) + marks_of(shape));
  launch.schedule = schedule_for(problem, shape, config.splits);
  const auto kernel_for = [&](const GatherShape& own, const tune::Config& settings) {
    return GatherKernel{
        gather_module(problem.target, *problem.family, problem.dtype, own, settings),
        count_blocks(launch.schedule.tasks, workers_for(problem, own),
                     problem.family->tiles_per_block(settings.tiles))};
  };
  launch.main = kernel_for(shape, config);
  if (shape.unites) launch.unite = unite_module(problem.target);
  ScratchLayout& scratch = launch.scratch;
  launch.splits =
      reserve_splits(scratch, problem.rows(), launch.schedule.splits, problem.value_columns);
  if (const int parts = launch.schedule.parts; parts > 1 && !problem.deterministic) {
    launch.splits = reserve_splits(scratch, problem.rows() / problem.batches * parts,
                                   kSplitPiecesOfPart, problem.value_columns);
    launch.split_requests = scratch.reserve<SplitRequest>(parts);
  }
  if (!makes_gradients(problem.job)) return launch;

  launch.key_sums = scratch.reserve<float>(problem.key_rows * shape.padded_columns());
  const i64 value_rows = problem.own_values ? problem.key_rows : 0;
  launch.value_sums = scratch.reserve<float>(value_rows * shape.padded_value_columns());
  if (problem.deterministic) {
    launch.fixed_sums = kernel_for(shape_for(problem, problem.job, KeySums::kFixed), config);
    launch.bounds = scratch.reserve<float>(problem.key_rows + value_rows);
    launch.exact_bounds = scratch.reserve<ExactSum>(problem.key_rows + value_rows);
  }
  if (problem.job == GatherJob::kDifferentiate && problem.rows() > 0) {
    // It has nothing to do in most calls, so it is not tuned.
    launch.row_sums = kernel_for(shape_for(problem, GatherJob::kSumRows), {});
    launch.row_terms = scratch.reserve<RowTerms>(problem.rows());
    launch.row_doubts = scratch.reserve<u8>(problem.rows());
  }
  return launch;
}

Explanation describe(const GatherLaunch& launch, const GatherProblem& problem) {
  const GatherShape shape = main_shape(problem);
  Explanation found{.backend = launch.family->name,
                    .config = name_of(launch.config),
                    .tile_queries = launch.schedule.task_queries,
                    .tile_keys = shape.step_slots(),
                    .packed_heads = std::min(shape.task_heads(), problem.heads_per_group),
                    .splits = launch.schedule.splits,
                    .shared_bytes = shape.shared_bytes(),
                    .why_config = launch.why_config,
                    .route = "gather"};
  for (const GatherKernel* kernel : {&launch.main, &launch.row_sums, &launch.fixed_sums}) {
    const SparseModule& module = kernel->module;
    if (module.source == nullptr) continue;
    found.registers = std::max(found.registers, module.resources.registers);
    found.spilled_bytes = std::max(found.spilled_bytes, module.resources.spilled_bytes);
    found.serialized_matmuls |= module.resources.serialized_matmuls;
    found.source += *module.source;
  }
  return found;
}

tune::Alternatives alternatives_to(const tune::Config& /*config*/, const GatherProblem& problem) {
  tune::Alternatives others{.knobs = {.tiles = {1, 4}}};
  if (!may_split(problem)) return others;
  // More would only cost scratch.
  constexpr i64 kMostTasksPerWorker = 8, kMostSplits = 256;
  const GatherShape shape = main_shape(problem);
  const i64 tasks = ceil_div<i64>(problem.rows(), shape.task_rows());
  const i64 most = std::min({kMostTasksPerWorker * workers_for(problem, shape) / tasks,
                             i64{problem.slots / kStepSlots}, kMostSplits});
  for (int splits = 1; splits <= most; splits *= 2) others.knobs.splits.push_back(splits);
  return others;
}

}  // namespace foveate::cuda
