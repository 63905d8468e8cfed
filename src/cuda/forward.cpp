#include "src/cuda/forward.h"

#include "kernels/params/screen.h"

namespace foveate::cuda {
namespace {

// Copies the table to `seen`, with -1 for the pages that the mask hides.
Pages screen_pages(const Queue& queue, const Attention& call, const Plan& plan, int* seen) {
  const PagedKeys& keys = call.paged_keys;
  const i64 width = call.shape.keys / call.page_size();
  const ScreenParams params{plan,
                            call.varlen.value_or(Varlen{}).segments,
                            static_cast<int>(call.shape.batches),
                            keys.pages,
                            seen,
                            width,
                            keys.alarm};
  queue.stream.launch(*screen_kernel(queue.target, *call.mask.program),
                      call.shape.batches * ceil_div<i64>(width, kScreenThreads), &params,
                      call.mask.words.data());
  return {seen, {width, 1}, keys.pages.size, keys.pages.count};
}

}  // namespace

void run(const Queue& queue, const ForwardLaunch& launch, const Attention& call) {
  const Family& family = *launch.family;
  const ForwardModule& module = *launch.module;
  const int splits = launch.walk.schedule.splits;
  const Scratch scratch = queue.take(launch.scratch);
  const TensorView query = addressable(queue, call.query, family),
                   key = addressable(queue, call.key, family),
                   value = addressable(queue, call.value, family);

  ForwardParams params{};
  params.walk = ready_walk(queue, launch.walk, scratch, {call.mask, call.mask_bits});
  params.query_rows = rows_of(query), params.key_rows = rows_of(key);
  params.value_rows = rows_of(value);
  family.forward.add_tensors(params, module.shape, {query, key, value, call.results.out});
  params.results = {rows_of(call.results.out),
                    call.results.lse,
                    call.results.max_scores,
                    call.sinks,
                    call.kept_scale,
                    call.score.factor,
                    nullptr,
                    nullptr};
  set_splits(params.results, scratch[launch.splits], call.rows(), splits);
  params.exponent_scale = call.score.factor * kLog2E;
  params.varlen = call.varlen.value_or(Varlen{}), params.pages = call.paged_keys.pages;
  if (int* seen = scratch[launch.seen_pages]) {
    params.pages = screen_pages(queue, call, params.walk.plan, seen);
  }
  if (call.pools()) {
    queue.stream.zero(call.results.block_maxima, call.count_blocks() * sizeof(float));
    params.pooling = {call.block_maxima(), scratch[launch.pooled_cells], launch.cells_per_warp};
  }
  queue.stream.launch(module.forward, round_up<i64>(launch.walk.blocks, module.shape.cluster),
                      &params, call.mask.words.data(), call.score.words.data(),
                      (call.dropout ? *call.dropout : call.mask).words.data());
  if (splits > 1) {
    queue.stream.launch(module.combine, ceil_div<i64>(call.rows(), kCombineThreads / 32), &params);
  }
}

}  // namespace foveate::cuda
