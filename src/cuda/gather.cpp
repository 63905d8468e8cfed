#include "src/cuda/gather.h"

namespace foveate::cuda {
namespace {

// They last as long as the queue.
UnitedSets unite_sets(const Queue& queue, const SparseModule& unite, const GatherSchedule& schedule,
                      const SelectedKeys& keys) {
  const BlockSets& sets = keys.sets;
  const int blocks = ceil_div(keys.sight.keys, sets.block_size);
  const int queries = schedule.task_queries, tiles = schedule.query_tiles();
  const auto capacity = static_cast<int>(std::min<i64>(i64{queries} * sets.count, blocks));
  const i64 unions = i64{sets.batches} * sets.groups * tiles;
  ScratchLayout layout;
  const Room<UnitedBlock> entries = layout.reserve<UnitedBlock>(unions * capacity);
  const Room<int> lengths = layout.reserve<int>(unions);
  const Scratch scratch = queue.take(layout);
  const UniteParams params{
      sets, blocks, {scratch[entries], scratch[lengths], queries, tiles, capacity}};
  if (unions > 0) queue.stream.launch(unite.kernel, unions, &params);
  return params.united;
}

// The arguments that all jobs have.
GatherParams params_for(const Queue& queue, const GatherLaunch& launch, const Gather& call) {
  GatherParams params{};
  params.schedule = launch.schedule;
  if (launch.schedule.tasks > 0) {
    params.query = launch.family->gather.map_of(call.q, launch.schedule);
  }
  params.query_rows = rows_of(call.q);
  params.selection = call.selection;
  params.keys = call.keys;
  params.second = call.second.value_or(SecondCache{}),
  params.dense = call.dense.value_or(DenseKeys{});
  params.selected = call.selected.value_or(SelectedKeys{});
  if (launch.unite) {
    params.united = unite_sets(queue, *launch.unite, launch.schedule, params.selected);
  }
  params.scale = call.scale;
  params.index_floor = call.index_floor;
  params.rows = call.rows();
  return params;
}

void run_kernel(const Queue& queue, const GatherKernel& kernel, const GatherParams& params) {
  if (kernel.blocks > 0) queue.stream.launch(kernel.module.kernel, kernel.blocks, &params);
}

void run_helper(const Queue& queue, const jit::Kernel& kernel, i64 warps,
                const GatherParams& params) {
  if (warps > 0) queue.stream.launch(kernel, ceil_div<i64>(warps, kernel.threads / 32), &params);
}

}  // namespace

void run(const Queue& queue, const GatherLaunch& launch, const Gather& call,
         const SparseResults& results) {
  const Scratch scratch = queue.take(launch.scratch);
  GatherParams params = params_for(queue, launch, call);
  params.results = {{results.out, {}, call.value_columns},
                    results.lse,
                    results.max_scores,
                    call.sinks,
                    1,
                    call.softmax_factor(),
                    nullptr,
                    nullptr};
  params.split_requests = scratch[launch.split_requests];
  const bool in_pieces = params.split_requests != nullptr;
  const i64 rows = in_pieces ? call.rows() / call.q.sizes[0] * launch.schedule.parts : call.rows();
  const int splits = in_pieces ? kSplitPiecesOfPart : launch.schedule.splits;
  set_splits(params.results, scratch[launch.splits], rows, splits);
  run_kernel(queue, launch.main, params);
  if (splits > 1) run_helper(queue, launch.main.module.finish, rows * kWarpsToCombine, params);
}

void run(const Queue& queue, const GatherLaunch& launch, const Gather& call, const float* per_row,
         float* per_slot) {
  GatherParams params = params_for(queue, launch, call);
  params.per_row = per_row;
  params.per_slot = per_slot;
  run_kernel(queue, launch.main, params);
}

void run(const Queue& queue, const GatherLaunch& launch, const Gather& call,
         const GatherGradients& gradients) {
  const Scratch scratch = queue.take(launch.scratch);
  GatherParams params = params_for(queue, launch, call);
  params.per_row = gradients.weights;
  params.d_per_slot = gradients.d_scores;
  params.d_per_row = gradients.d_weights;
  params.d_query = gradients.d_query;
  params.d_keys = gradients.d_keys;
  params.d_values = gradients.d_values;
  params.key_rows = call.key_rows();
  const i64 summed_rows = (call.own_values ? 2 : 1) * params.key_rows;
  params.key_sums = queue.zero(scratch[launch.key_sums], launch.key_sums.count);
  params.value_sums = queue.zero(scratch[launch.value_sums], launch.value_sums.count);
  params.bounds =
      queue.begin_sums(scratch[launch.bounds], summed_rows, scratch[launch.exact_bounds]);
  if (launch.row_sums.blocks > 0) {
    params.d_out = launch.family->gather.map_of(gradients.d_out, launch.schedule);
    params.out_rows = rows_of(gradients.out);
    params.d_out_rows = rows_of(gradients.d_out);
    params.row_inputs = gradients.rows;
    params.row_terms = scratch[launch.row_terms];
    params.row_doubts = scratch[launch.row_doubts];
    run_helper(queue, launch.row_sums.module.prepare, call.rows(), params);
    run_kernel(queue, launch.row_sums, params);
  }
  run_kernel(queue, launch.main, params);
  queue.finish_sums(params.bounds);
  run_kernel(queue, launch.fixed_sums, params);
  run_helper(queue, launch.main.module.finish, summed_rows, params);
}

}  // namespace foveate::cuda
