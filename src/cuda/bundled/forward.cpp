#include "src/cuda/bundled/passes.h"
#include "src/cuda/shapes.h"
#include "src/cuda/tensor_maps.h"

namespace foveate::cuda::bundled {
namespace {

constexpr int kWideTile = 128;

ForwardShape forward_shape(const Call& call, bool inverted) {
  const Selected& selected = call.selected;
  const int widest = std::max(selected.head_size(), selected.value_size());
  ForwardShape shape{};
  shape.warpgroups = 2, shape.stages = 2, shape.blocks_per_sm = 1;
  shape.tile_keys = widest <= kWideTile ? kWideTile : kWideTile / 2;
  // A task of one step would gain nothing from that.
  shape.query_in_registers = !inverted && selected.head_size() > kSlabColumns;
  shape = completed(shape, call.forward_problem());
  shape.run_keys = run_of(selected, shape.tile_keys);
  shape.bundle_rows = call.bundles.rows, shape.inverted = inverted;
  return shape;
}

// A part costs as much as this many keys of a union.
constexpr float kKeysForOnePart = 390;

bool may_gain_by_inverting(const Call& call, int multiprocessors) {
  constexpr i64 kFewestWaves = 4;
  const Selected& selected = call.selected;
  const int queries = kTileRows / call.bundles.rows;
  const float most_waste =
      std::min(static_cast<float>(queries),
               static_cast<float>(selected.sight.keys) /
                   static_cast<float>(kWideTile * call.tiles_per_query(kWideTile)));
  return selected.block_size % kWideTile == 0 &&
         std::max(selected.head_size(), selected.value_size()) <= kWideTile &&
         most_waste * kWideTile > kKeysForOnePart &&
         call.streams() * call.rows() >= kFewestWaves * multiprocessors * kTileRows;
}

}  // namespace

ForwardPass::ForwardPass(const Queue& queue, const Call& call)
    : queue_(queue),
      call_(call),
      unions_(forward_module(call.forward_problem(), {forward_shape(call, false)}, {})) {
  if (!may_gain_by_inverting(call, queue.target.multiprocessors)) return;
  constexpr int kChoosersPerTile = 64, kStepsPerTask = 8;
  const int queries = kTileRows / call.bundles.rows;
  inversion_ = lay_out_inversion(call, {kWideTile, queries, kStepsPerTask * queries,
                                        chunk_for(call, kWideTile, kChoosersPerTile)});
  const i64 row_bytes = call.selected.value_size() * i64{sizeof(u16)} + i64{sizeof(float)},
            bytes = row_bytes * inversion_.entries_per_chunk * call.bundles.rows;
  if (bytes > call.scratch_budget()) return;
  cut_into_rounds(call, bytes, inversion_.chunks);
  inverted_ = forward_module(call.forward_problem(), {forward_shape(call, true)}, {});
  inversion_module(queue.target, call.selected.query.dtype);
}

void ForwardPass::run() const {
  if (!inverted_) return walk_unions(nullptr);
  const JudgeParams params{call_.lists, kTileRows / call_.bundles.rows, kWideTile,
                           kKeysForOnePart / kWideTile, queue_.allocate<Verdict>(1)};
  queue_.stream.launch(inversion_module(queue_.target, call_.selected.query.dtype)->judge, 1,
                       &params);
  walk_unions(&params.verdict->unites);
  go_through_choosers(&params.verdict->inverts);
}

Results ForwardPass::results() const {
  const Selected& selected = call_.selected;
  return {rows_of(selected.out), selected.lse, nullptr, selected.sinks, 1,
          call_.score.factor,    nullptr,      nullptr};
}

ForwardParams ForwardPass::params_for(const ForwardShape& shape) const {
  const Selected& selected = call_.selected;
  ForwardParams params{};
  params.query = call_.map_of_bundles(selected.query);
  params.key = call_.map_of_keys(selected.key, shape.run_keys);
  params.value = call_.map_of_keys(selected.value, shape.run_keys);
  params.walk = call_.walk_of_unions(queue_);
  // These two number the results' rows.
  params.walk.schedule.heads = selected.heads(), params.walk.schedule.queries = selected.queries();
  params.results = results();
  params.exponent_scale = call_.score.factor * kLog2E;
  return params;
}

void ForwardPass::launch(const ForwardModule& module, u32 blocks, const ForwardParams& params,
                         const Lists& lists) const {
  queue_.stream.launch(module.forward, blocks, &params, &lists, call_.score.words.data(), &lists);
}

void ForwardPass::walk_unions(const u32* needed) const {
  const ForwardParams params = params_for(unions_->shape);
  Lists lists = call_.lists;
  lists.needed = needed;
  launch(*unions_, call_.count_blocks(params.walk), params, lists);
}

void ForwardPass::go_through_choosers(const u32* needed) const {
  const Selected& selected = call_.selected;
  InversionParams inversion = inversion_;
  inversion.lists.needed = needed;
  invert(queue_, call_, inversion, true);

  const Chunks& chunks = inversion.chunks;
  const i64 rows = i64{chunks.in_round} * inversion.entries_per_chunk * call_.bundles.rows;
  const TensorView parts =
      dense_view(queue_.allocate<u16>(rows * selected.value_size()), selected.out.dtype,
                 selected.out.device, {1, 1, rows, selected.value_size()});
  ForwardParams params = params_for(inverted_->shape);
  params.out = tensor_map(parts, kWarpRows);
  params.walk.schedule.queries = static_cast<int>(rows);
  params.results.out = rows_of(parts), params.results.lse = queue_.allocate<float>(rows);
  params.results.sinks = {};
  JoinParams join{results(),
                  rows_of(parts),
                  params.results.lse,
                  inversion.places,
                  inversion.tiles_per_query,
                  call_.bundles,
                  static_cast<u32>(call_.lists.groups),
                  static_cast<u32>(selected.queries()),
                  static_cast<u32>(chunks.in_group * chunks.queries),
                  0,
                  0,
                  needed};
  join.results.score_factor = 1;
  const auto helpers = inversion_module(queue_.target, selected.query.dtype);
  Lists lists = inversion.lists;
  for (int round = 0; round < chunks.rounds(); ++round) {
    lists.choosers = inversion.choosers_of(round);
    launch(*inverted_, queue_.target.multiprocessors, params, lists);
    join.first_query = join.end_query, join.end_query += chunks.in_this(round) * chunks.queries;
    queue_.stream.launch(helpers->join, kJoinBlocksPerSm * queue_.target.multiprocessors, &join);
  }
}

Explanation ForwardPass::describe() const {
  const ForwardShape& shape = unions_->shape;
  Explanation found{.backend = call_.forward_problem().family->name,
                    .config = name_of(shape),
                    .tile_queries = kTileRows / call_.bundles.rows,
                    .tile_keys = shape.run_keys,
                    .packed_heads = call_.bundles.heads,
                    .registers = shape.consumer_registers(),
                    .route = inverted_ ? "unions or choosers" : "unions"};
  for (const auto& module : {unions_, inverted_}) {
    if (module) add_kernel(*module, found);
  }
  return found;
}

}  // namespace foveate::cuda::bundled
