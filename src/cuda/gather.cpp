#include "src/cuda/gather.h"

#include <limits>
#include <optional>

#include "src/cuda/sparse_modules.h"
#include "src/cuda/tensor_maps.h"
#include "src/cuda/tuning_keys.h"

namespace foveate::cuda {
namespace {

// One launch: its kernel, its tasks and the arguments that all jobs have.
struct Launch {
  const Queue& queue;
  GatherShape shape;
  SparseModule module;
  tune::Config config;
  GatherParams params{};

  Launch(const Queue& queue, const Gather& call, GatherJob job, KeySums sums = KeySums::kFloat,
         bool has_output = true)
      : queue(queue),
        shape(gather_shape(queue.target, call.q.dtype, call.heads_per_group(),
                           {job, call.columns(), int{call.quantized}, sums})) {
    choose(call, has_output);
    const int head_blocks = ceil_div(call.heads_per_group(), shape.task_heads());
    const i64 tasks = call.queries() * call.groups * (shape.sums_heads() ? 1 : head_blocks);
    if (tasks * head_blocks > std::numeric_limits<int>::max()) {
      throw ValueError(
          concat("this call has ", tasks, " tiles of heads but must have fewer than 2^31"));
    }
    params.schedule = {static_cast<int>(call.q.sizes[1]),
                       call.groups,
                       call.heads_per_group(),
                       head_blocks,
                       1,
                       call.selection.slots,
                       static_cast<u32>(tasks)};
    if (tasks > 0) params.query = map_of(call.q);
    params.query_rows = rows_of(call.q);
    params.selection = call.selection;
    params.keys = call.keys;
    params.scale = call.scale;
    params.rows = call.rows();
  }

  // Shared memory leaves room for one layout alone.
  void choose(const Gather& call, bool has_output) {
    const auto build = [&](const tune::Config& wanted) {
      module = gather_module(queue.target, call.q.dtype, shape, wanted);
      return concat(shape.task_heads(), "x", shape.step_slots());
    };
    const auto alternatives = [&](const tune::Config&) {
      tune::Alternatives others{.knobs = {.tiles = {1, 4}}};
      const i64 tasks = ceil_div<i64>(call.rows(), shape.task_heads());
      for (int splits = 1;
           shape.job == GatherJob::kAttend && has_output && splits * tasks <= 8 * i64{workers()} &&
           splits <= std::min(call.selection.slots / kStepSlots, 256);
           splits *= 2) {
        others.knobs.splits.push_back(splits);
      }
      return others;
    };
    if (shape.job == GatherJob::kSumRows) {  // It has nothing to do in most calls.
      build(config);
      return;
    }
    config = tune::choose(queue.context, queue.target.device, {},
                          tuning_key(call, shape, has_output, queue.target), build, alternatives)
                 .config;
  }

  TensorMap map_of(const TensorView& heads) const {
    return shape.warps.portable() ? TensorMap{}
                                  : tensor_map(heads, params.schedule.heads_in_tile());
  }

  int workers() const { return queue.target.multiprocessors * shape.blocks_per_sm(); }

  void run() const {
    const u32 blocks =
        count_blocks(params.schedule.tasks, workers(), tiles_per_block(config, shape.warps));
    if (blocks > 0) queue.stream.launch(module.kernel, blocks, &params);
  }

  void run_helper(const jit::Kernel& kernel, i64 warps) const {
    if (warps > 0) queue.stream.launch(kernel, ceil_div<i64>(warps, kernel.threads / 32), &params);
  }
};

// Splitting the slots puts idle multiprocessors to work. It changes the rounding, so it must not
// depend on the batch if the result may not.
void split_slots(const Gather& call, int workers, int tuned, GatherSchedule& schedule) {
  const int steps = ceil_div(call.selection.slots, kStepSlots);
  const int wanted = tuned > 0 ? tuned : choose_splits(schedule.tasks, steps, workers);
  if (call.deterministic || wanted == 1 || steps == 0) return;
  schedule.slots_per_split = ceil_div(steps, wanted) * kStepSlots;
  schedule.splits = ceil_div(call.selection.slots, schedule.slots_per_split);
  schedule.tasks *= schedule.splits;
}

}  // namespace

void launch_attend(const Queue& queue, const Gather& call, const SparseResults& results) {
  Launch launch(queue, call, GatherJob::kAttend, KeySums::kFloat, results.out != nullptr);
  if (tune::is_survey(queue.context)) return;
  GatherParams& params = launch.params;
  if (results.out != nullptr) {
    split_slots(call, launch.workers(), launch.config.splits, params.schedule);
  }
  params.results = {{results.out, {}, kLatentSize},
                    results.lse,
                    results.max_scores,
                    call.sinks,
                    1,
                    call.softmax_factor(),
                    nullptr,
                    nullptr};
  queue.add_splits(params.results, call.rows(), params.schedule.splits);
  launch.run();
  if (params.schedule.splits > 1) {
    launch.run_helper(launch.module.finish, call.rows() * kWarpsToCombine);
  }
}

void launch_sum_heads(const Queue& queue, const Gather& call, GatherJob job, const float* per_row,
                      float* per_slot) {
  Launch launch(queue, call, job);
  if (tune::is_survey(queue.context)) return;
  launch.params.per_row = per_row;
  launch.params.per_slot = per_slot;
  launch.run();
}

void launch_differentiate(const Queue& queue, const Gather& call,
                          const GatherGradients& gradients) {
  const GatherJob job =
      gradients.of_attention() ? GatherJob::kDifferentiate : GatherJob::kDifferentiateScores;
  Launch first(queue, call, job, call.deterministic ? KeySums::kMeasure : KeySums::kFloat);
  std::optional<Launch> sums;
  if (gradients.of_attention() && call.rows() > 0) sums.emplace(queue, call, GatherJob::kSumRows);
  if (tune::is_survey(queue.context)) return;
  GatherParams& params = first.params;
  params.per_row = gradients.weights;
  params.d_per_slot = gradients.d_scores;
  params.d_per_row = gradients.d_weights;
  params.d_query = gradients.d_query;
  params.d_keys = gradients.d_keys;
  params.key_sums = queue.zeros<float>(call.key_rows() * first.shape.padded_columns());
  params.bounds = call.deterministic ? queue.begin_sums(queue.allocate<float>(call.key_rows()),
                                                        call.key_rows(), true)
                                     : SharedSums{nullptr, nullptr, call.key_rows()};
  if (sums) {
    params.d_out = first.map_of(gradients.d_out);
    params.out_rows = rows_of(gradients.out);
    params.d_out_rows = rows_of(gradients.d_out);
    params.row_inputs = gradients.rows;
    params.row_terms = queue.allocate<RowTerms>(call.rows());
    params.row_doubts = queue.allocate<u8>(call.rows());
    sums->params = params;
    sums->run_helper(sums->module.prepare, call.rows());
    sums->run();
  }
  first.run();
  if (call.deterministic) {
    queue.finish_sums(params.bounds);
    Launch second(queue, call, job, KeySums::kFixed);
    second.params = params;
    second.run();
  }
  first.run_helper(first.module.finish, call.key_rows());
}

}  // namespace foveate::cuda
