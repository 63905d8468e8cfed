#include "src/cuda/forward.h"

#include "src/cuda/tensor_maps.h"
#include "src/cuda/walk.h"

namespace foveate::cuda {
namespace {

PoolingParams begin_pooling(const Queue& queue, const Attention& call, const ForwardShape& shape,
                            i64 blocks) {
  queue.stream.zero(call.results.block_maxima, call.count_blocks() * sizeof(float));
  const i64 cells =
      round_up<i64>((call.shape.keys + shape.tile_keys) / shape.pooled_keys, kPooledAtOnce);
  return {call.block_maxima(), queue.allocate<float>(blocks * shape.tile_queries() * cells),
          static_cast<int>(cells)};
}

// The table, with -1 for the pages that the mask hides.
Pages seen_pages(const Queue& queue, const Attention& call, const Plan& plan) {
  const Paging& paging = call.paging;
  const i64 width = call.shape.keys / call.page_size();
  const ScreenParams params{plan,
                            paging.segments,
                            static_cast<int>(call.shape.batches),
                            paging.pages,
                            queue.allocate<int>(call.query.sizes[0] * width),
                            width,
                            paging.alarm};
  queue.stream.launch(*screen_kernel(queue.target, *call.mask.program),
                      call.shape.batches * ceil_div<i64>(width, kScreenThreads), &params,
                      call.mask.words.data());
  return {params.seen, {width, 1}, paging.pages.size, paging.pages.count};
}

void set_tensors(const Queue& queue, const Attention& call, const ForwardShape& shape,
                 const Schedule& schedule, ForwardParams& params) {
  const bool portable = shape.warps.portable();
  const TensorView query = addressable(queue, call.query, portable),
                   key = addressable(queue, call.key, portable),
                   value = addressable(queue, call.value, portable);
  params.query_rows = rows_of(query), params.key_rows = rows_of(key);
  params.value_rows = rows_of(value);
  if (portable) return;
  const int key_rows = call.paged() ? shape.piece_rows() : shape.run_keys;
  params.query = tensor_map(query, shape.line > 0 ? RowOrder::kStrip : schedule.packed_queries,
                            schedule.packed_heads);
  params.key = tensor_map(key, key_rows), params.value = tensor_map(value, key_rows);
  if (call.paged()) {
    params.least_values = tensor_map(value, kLeastPieceRows);
    params.value_row = tensor_map(value, 1);
  }
  if (shape.stages_output()) params.out = tensor_map(call.results.out, kWarpRows);
}

}  // namespace

Schedule schedule_for(const Target& target, const Attention& call, const ForwardShape& shape,
                      const tune::Config& config) {
  return schedule_tasks(call, shape, target.multiprocessors * shape.blocks_per_sm,
                        target.cache_bytes, {config.splits, config.group});
}

void launch_forward(const Queue& queue, const ForwardModule& module, const tune::Config& config,
                    const Attention& call) {
  const ForwardShape& shape = module.shape;
  ForwardParams params{};
  const Schedule schedule = schedule_for(queue.target, call, shape, config);
  set_tensors(queue, call, shape, schedule, params);
  params.paging = call.paging;
  params.results = {rows_of(call.results.out),
                    call.results.lse,
                    call.results.max_scores,
                    call.sinks,
                    call.kept_scale,
                    call.score.factor,
                    nullptr,
                    nullptr};
  queue.add_splits(params.results, call.rows(), schedule.splits);
  params.exponent_scale = call.score.factor * kLog2E;

  const int workers = queue.target.multiprocessors * shape.blocks_per_sm;
  int tiles = call.pools() ? 0 : tiles_per_block(config, shape.warps);
  // A cluster's blocks must keep to neighbouring tasks, so they draw none.
  if (shape.cluster > 1 && tiles == 0) {
    tiles = static_cast<int>(ceil_div<i64>(schedule.tasks, workers));
  }
  const ReadyWalk ready =
      ready_walk(queue, {call.mask, call.shape, schedule, shape.order(), shape.tile_keys,
                         shape.run_keys, workers, tiles, call.mask_bits, false});
  params.walk = ready.walk;
  if (call.paging.may_hide_pages && call.shape.keys > 0) {
    params.paging.pages = seen_pages(queue, call, ready.walk.plan);
  }
  if (shape.pooled_keys > 0) params.pooling = begin_pooling(queue, call, shape, ready.blocks);
  queue.stream.launch(module.forward, round_up<i64>(ready.blocks, shape.cluster), &params,
                      call.mask.words.data(), call.score.words.data(),
                      (call.dropout ? *call.dropout : call.mask).words.data());
  if (schedule.splits > 1) {
    queue.stream.launch(module.combine, ceil_div<i64>(call.rows(), kCombineThreads / 32), &params);
  }
}

}  // namespace foveate::cuda
