#include "src/cuda/forward.h"

#include "kernels/params/screen.h"
#include "src/common/dtype.h"
#include "src/cuda/narrowing.h"

namespace foveate::cuda {
namespace {

// A copy of the table, with -1 for the pages that the mask hides. It lies in `room`, or else with
// the step's plans.
Pages screen_pages(const Queue& queue, const Attention& call, const Plan& plan, int* room) {
  const PagedKeys& keys = call.paged_keys;
  const i64 width = call.shape.keys / call.page_size();
  const auto screen = [&](int* seen) {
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
  };
  const auto key = [&] { return call.mask.key_with(keys.pages, call.shape); };
  return {shared_or_own(keys.step, room, key, call.query.sizes[0] * width, screen),
          {width, 1},
          keys.pages.size,
          keys.pages.count};
}

void add_tangents(const Queue& queue, const ForwardLaunch& launch, const Tangents& given,
                  DualParams& params) {
  const Family& family = *launch.family;
  const TensorView query = addressable(queue, given.query, family),
                   key = addressable(queue, given.key, family),
                   value = addressable(queue, given.value, family);
  TangentParams& to = params.tangents;
  to.query_rows = rows_of(query), to.key_rows = rows_of(key), to.value_rows = rows_of(value);
  to.out = rows_of(given.out), to.lse = given.lse, to.sinks = given.sinks;
  to.captured = given.captured, to.slope_factor = given.slope_factor;
  family.forward.add_tangents(params, launch.module->shape, {query, key, value, given.out, {}});
}

}  // namespace

void run(const Queue& queue, const ForwardLaunch& launch, const Attention& call) {
  const Family& family = *launch.family;
  const ForwardModule& module = *launch.module;
  const int splits = launch.walk.schedule.splits;
  const Scratch scratch = queue.take(launch.scratch);
  TensorView query = addressable(queue, call.query, family),
             key = addressable(queue, call.key, family),
             value = addressable(queue, call.value, family);

  DualParams params{};
  params.walk = ready_walk(queue, launch.walk, scratch, {call.mask, call.mask_bits}, call.ends,
                           call.paged_keys.step);
  params.query_rows = rows_of(query), params.key_rows = rows_of(key);
  params.exponent_scale = call.score.factor * kLog2E;
  params.varlen = call.varlen.value_or(Varlen{}), params.pages = call.paged_keys.pages;
  if (call.paged_keys.may_be_hidden && call.shape.keys > 0) {
    params.pages = screen_pages(queue, call, params.walk.plan, scratch[launch.seen_pages]);
  }
  if (call.pools()) {
    queue.stream.zero(call.results.block_maxima, call.count_blocks() * sizeof(float));
    params.pooling = {call.block_maxima(), scratch[launch.pooled_cells], launch.cells_per_warp};
  }
  ReadyBias bias;
  if (const auto& read = call.score.program->pair_read;
      call.bias && read && module.shape.bias_bytes > 0) {
    bias = {addressable(queue, *call.bias, family), read->along_keys};
  }

  if (call.tangents != nullptr) add_tangents(queue, launch, *call.tangents, params);
  if (launch.narrowing != nullptr) {
    params.value_rows = rows_of(value);
    const NarrowedCall copies = narrow(queue, *launch.narrowing, call, params);
    params.narrowed = copies.narrowed, query = copies.query, key = copies.key;
  }

  const auto launch_for = [&](i64 first_column) {
    const TensorView values = columns_of(value, first_column, module.shape.value_size),
                     out = columns_of(call.results.out, first_column, module.shape.value_size);
    params.value_rows = rows_of(values);
    family.forward.add_tensors(params, module.shape, {query, key, values, out, bias});
    params.results = {rows_of(out), call.results.lse, call.results.max_scores,
                      call.sinks,   call.kept_scale,  call.score.factor,
                      nullptr,      nullptr,          call.paged_keys.value_scale};
    set_splits(params.results, scratch[launch.splits], call.rows(), splits);
    queue.stream.launch(module.forward, round_up<i64>(launch.walk.blocks, module.shape.cluster),
                        &params, call.mask.words.data(), call.score.words.data(),
                        (call.dropout ? *call.dropout : call.mask).words.data());
    if (splits > 1) {
      queue.stream.launch(module.combine, ceil_div<i64>(call.rows(), kCombineThreads / 32),
                          &params);
    }
  };
  if (call.start_beside) call.start_beside(), params.runs_beside = true;
  launch_for(0);
  // Where the shape takes half of the values, the halves overlap, so that both are nearly whole.
  const i64 aligned_columns = 16 / size_of(value.dtype);
  if (const i64 left = call.value_size() - module.shape.value_size; left > 0) {
    launch_for(round_up(left, aligned_columns));
  }
}

}  // namespace foveate::cuda
