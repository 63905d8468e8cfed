#include "src/cuda/decode.h"

namespace foveate::cuda {

void run(const Queue& queue, const DecodeLaunch& launch, const Decode& call) {
  const Scratch scratch = queue.take(launch.scratch);
  DecodeParams params = launch.params;
  params.launch = call.launch, params.pages = call.paged_keys.pages, params.varlen = call.varlen;
  params.query = rows_of(call.query), params.key = rows_of(call.key);
  params.value = rows_of(call.value);
  params.results = {.out = rows_of(call.out),
                    .lse = call.launch.lse,
                    .max_scores = nullptr,
                    .sinks = call.sinks,
                    .kept_scale = 1,
                    .score_factor = call.score.factor,
                    .split_out = scratch[launch.sums],
                    .split_statistics = scratch[launch.statistics],
                    .value_scale = call.paged_keys.value_scale};
  params.exponent_scale = call.score.factor * kLog2E;
  params.mask_by_head = (call.mask.varies & kOnHead) != 0;
  params.plans = scratch[launch.plans], params.cuts = scratch[launch.cuts];
  params.members = scratch[launch.members], params.lists = scratch[launch.lists];

  const DecodeModule& module = *launch.module;
  const Word* mask = call.mask.words.data();
  queue.stream.launch(module.plan, call.launch.requests.count, &params, mask);
  queue.stream.launch(module.decode, i64{params.shares} * params.streams, &params, mask,
                      call.score.words.data());
  queue.stream.launch(module.merge, ceil_div<i64>(launch.merging_warps, kDecodeMergeThreads / 32),
                      &params);
}

}  // namespace foveate::cuda
