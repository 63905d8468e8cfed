#include <bit>

#include "src/cuda/bundled/passes.h"
#include "src/cuda/row_terms.h"
#include "src/cuda/shapes.h"

namespace foveate::cuda::bundled {
namespace {

// The widest and deepest with so many warpgroups that fits, if any does.
std::vector<BackwardShape> backward_shape(const Call& call, Pass pass, int warpgroups = 2) {
  const BackwardProblem problem = call.backward_problem();
  const int fewest_columns = is_by_key(pass) ? kWarpgroupRows : 0;
  for (const int height : problem.family->backward.heights()) {
    for (BackwardShape shape : problem.family->backward.candidates(problem, pass, height)) {
      shape.bundle_rows = call.bundles.rows, shape.owns_queries = 0;
      shape.run_columns =
          shape.by_key() ? call.bundles.rows : run_of(call.selected, shape.tile_columns);
      if (shape.warpgroups == warpgroups && !shape.relays && shape.tile_columns >= fewest_columns &&
          std::has_single_bit<u32>(shape.tile_columns) &&
          shape.shared_bytes() <= shape.shared_budget()) {
        return {shape};
      }
    }
  }
  return {};
}

std::vector<std::vector<BackwardShape>> backward_shapes(const Call& call) {
  using enum Pass;
  const auto all = backward_shape(call, kAll), low = backward_shape(call, kKeyAndValue, 1),
             sums = backward_shape(call, kSums);
  // A tall tile of several blocks would go through the choosers of them all.
  const bool prefers_low = run_of(call.selected, kTileRows) < kTileRows && !low.empty();
  if (!all.empty() && !prefers_low && !call.selected.deterministic) return {all, sums};
  return {prefers_low ? low : backward_shape(call, kKeyAndValue), backward_shape(call, kQuery),
          sums};
}

}  // namespace

BackwardPass::BackwardPass(const Queue& queue, const Call& call)
    : queue_(queue),
      call_(call),
      modules_(backward_modules(call.backward_problem(), backward_shapes(call), {})) {
  inversion_module(queue.target, call.selected.query.dtype);
  const BackwardShape& shape = by_key().shape;
  if (call.selected.deterministic) {
    // A tile's choosers in a chunk are one task, and each chunk has its own copy of the keys' sums.
    // Those take no more memory than the query.
    const int chunks = std::max(call.bundles.heads / 4, 1), queries = call.selected.queries();
    inversion_ =
        lay_out_inversion(call, {shape.tile_rows(), 1, queries, ceil_div(queries, chunks)});
    return;
  }
  // More would not stay in the cache, and would end a launch unevenly.
  constexpr int kChoosersPerTile = 64, kStepsPerTask = 32;
  inversion_ = lay_out_inversion(
      call, {shape.tile_rows(), 1, kStepsPerTask * shape.tile_columns / shape.run_columns,
             chunk_for(call, shape.tile_rows(), kChoosersPerTile)});
  if (!shape.sums_queries()) return;
  const i64 row_bytes = shape.head_size * i64{sizeof(float)};
  cut_into_rounds(call, row_bytes * bands_per_chunk() * kFewestBundleRows, inversion_.chunks);
}

void BackwardPass::run(const SelectedBackward& backward) const {
  BackwardParams params = begin(backward);
  walk_unions(*modules_->sums, params, backward.d_out);
  if (modules_->passes.size() > 1) walk_unions(*modules_->passes.back(), params, backward.d_out);
  go_through_choosers(params, backward);
}

// Writes the rows' terms, and clears the query's sums.
BackwardParams BackwardPass::begin(const SelectedBackward& backward) const {
  const Selected& selected = call_.selected;
  const BackwardShape& shape = by_key().shape;
  const TermsLayout layout(call_.streams(), selected.queries(), call_.bundles);
  const i64 sums = shape.sums_queries() ? i64{inversion_.chunks.in_round} * bands_per_chunk() *
                                              kFewestBundleRows * shape.head_size
                                        : 0;
  BackwardParams params{};
  params.walk = call_.walk_of_unions(queue_);
  params.terms = layout.begin(queue_, queue_.allocate<float>(layout.words()));
  params.query_heads = call_.lists.groups;
  params.d_query = rows_of(backward.d_query);
  params.d_key = rows_of(backward.d_key), params.d_value = rows_of(backward.d_value);
  params.query_sums = sums > 0 ? queue_.allocate<float>(sums) : nullptr;
  params.factor = call_.score.factor, params.kept_scale = 1;
  params.inputs = backward.rows;
  launch_row_terms(queue_, *modules_->sums,
                   {backward.rows,
                    {},
                    rows_of(selected.out),
                    rows_of(backward.d_out),
                    params.terms,
                    selected.batches(),
                    selected.heads(),
                    selected.queries(),
                    params.factor,
                    params.query_sums,
                    sums,
                    call_.bundles.heads});
  return params;
}

void BackwardPass::add_maps(BackwardParams& params, const BackwardShape& shape,
                            const TensorView& d_out) const {
  const Selected& selected = call_.selected;
  const int keys = shape.by_key() ? shape.tile_rows() : shape.run_columns;
  params.row_products = call_.map_of_bundles(selected.query);
  params.row_values = call_.map_of_bundles(d_out);
  params.column_products = call_.map_of_keys(selected.key, keys);
  params.column_values = call_.map_of_keys(selected.value, keys);
  if (!shape.by_key()) return;
  std::swap(params.row_products, params.column_products);
  std::swap(params.row_values, params.column_values);
}

void BackwardPass::launch(const BackwardModule& module, u32 blocks, const BackwardParams& params,
                          const Lists& lists) const {
  queue_.stream.launch(module.kernel, blocks, &params, &lists, call_.score.words.data(), &lists);
}

void BackwardPass::walk_unions(const BackwardModule& module, BackwardParams& params,
                               const TensorView& d_out) const {
  add_maps(params, module.shape, d_out);
  launch(module, call_.count_blocks(params.walk), params, call_.lists);
}

void BackwardPass::go_through_choosers(BackwardParams& params,
                                       const SelectedBackward& backward) const {
  const Selected& selected = call_.selected;
  const BackwardModule& module = by_key();
  InversionParams inversion = inversion_;
  invert(queue_, call_, inversion, false);
  const Chunks& chunks = inversion.chunks;

  add_maps(params, module.shape, backward.d_out);
  Schedule& schedule = params.walk.schedule;
  std::swap(schedule.queries, schedule.keys);
  schedule.member_batches = static_cast<int>(selected.batches() / selected.key.sizes[0]);
  const i64 key_streams = selected.key.sizes[0] * selected.key_heads();
  const i64 squares = key_streams * ceil_div(selected.sight.keys, kWarpRows) *
                      module.shape.gradient_columns() / kWarpRows;
  RoundSums& sums = params.round_sums;
  sums.bands_in_group = chunks.in_group * bands_per_chunk(), sums.chunks_in_group = chunks.in_group;
  sums.copies = selected.deterministic ? chunks.count / key_streams : 1;
  sums.keys = queue_.zeros<float>(sums.copies * squares * kWarpRows * kWarpRows);

  Lists lists = inversion.lists;
  for (int round = 0; round < chunks.rounds(); ++round) {
    sums.first_band += sums.bands, sums.bands = chunks.in_this(round) * bands_per_chunk();
    sums.is_last = round + 1 == chunks.rounds();
    lists.choosers = inversion.choosers_of(round);
    launch(module, queue_.target.multiprocessors * module.shape.blocks_per_sm(), params, lists);
    if (!module.shape.sums_queries()) continue;
    const i64 patches = i64{sums.bands} / 2 * module.shape.slabs();
    queue_.stream.launch(module.finish_query, ceil_div<i64>(patches, kHelperWarps), &params);
  }
  queue_.stream.launch(module.merge, ceil_div<i64>(squares, kMergeThreads / 32), &params);
}

Explanation BackwardPass::describe() const {
  const BackwardShape& shape = by_key().shape;
  Explanation found{.backend = call_.backward_problem().family->name,
                    .tile_queries = shape.tile_columns / call_.bundles.rows,
                    .tile_keys = shape.tile_rows(),
                    .packed_heads = call_.bundles.heads,
                    .registers = shape.consumer_registers(),
                    .serialized_matmuls = modules_->sums->resources.serialized_matmuls,
                    .route = shape.sums_queries() ? "choosers" : "choosers and unions"};
  for (const auto& module : modules_->passes) {
    found.config += (found.config.empty() ? "" : " + ") + name_of(module->shape);
    add_kernel(*module, found);
  }
  return found;
}

}  // namespace foveate::cuda::bundled
