#include "src/cuda/decode.h"

#include "src/cuda/prepare.h"

namespace foveate::cuda {
namespace {

DecodeParams params_of(const Queue& queue, const DecodeLaunch& launch, const Decode& call) {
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
  return params;
}

class CudaDecode final : public PreparedDecode {
 public:
  CudaDecode(const Queue& queue, const Decode& call)
      : queue_(queue),
        call_(call),
        launch_(prepare(queue.context, problem_of(queue.target, call))) {}

  void start() override {
    params_ = params_of(queue_, *launch_, call_);
    const DecodeModule& module = *launch_->module;
    const Word* mask = call_.mask.words.data();
    if (params_.plans != nullptr) {
      queue_.stream.launch(module.plan, call_.launch.requests.count, &params_, mask);
    }
    queue_.stream.launch(module.decode, i64{params_.shares} * params_.streams, &params_, mask,
                         call_.score.words.data());
  }

  void finish() override {
    queue_.stream.launch(launch_->module->merge,
                         ceil_div<i64>(launch_->merging_warps, kDecodeMergeThreads / 32), &params_);
  }

  Explanation describe() const override {
    return cuda::describe(*launch_, problem_of(queue_.target, call_));
  }

 private:
  const Queue& queue_;
  const Decode& call_;
  std::shared_ptr<const DecodeLaunch> launch_;
  DecodeParams params_{};
};

}  // namespace

std::unique_ptr<PreparedDecode> prepare_decode(const Queue& queue, const Decode& call) {
  return std::make_unique<CudaDecode>(queue, call);
}

}  // namespace foveate::cuda
