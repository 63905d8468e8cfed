#include "src/cuda/decode.h"

#include "src/cuda/prepare.h"

namespace foveate::cuda {
namespace {

DecodeParams params_of(const DecodeLaunch& launch, const Scratch& scratch, const Decode& call) {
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
  params.cuts = scratch[launch.cuts];
  return params;
}

class CudaDecode final : public PreparedDecode {
 public:
  CudaDecode(const Queue& queue, const Decode& call)
      : queue_(queue),
        call_(call),
        launch_(prepare(queue.context, problem_of(queue.target, call))) {}

  void start() override {
    const Scratch scratch = queue_.take(launch_->scratch);
    params_ = params_of(*launch_, scratch, call_);
    if (launch_->planned.bytes() > 0) add_plan(scratch[launch_->own_plan]);
    queue_.stream.launch(launch_->module->decode, i64{params_.shares} * params_.streams, &params_,
                         call_.mask.words.data(), call_.score.words.data());
  }

  void finish() override {
    queue_.stream.launch(launch_->module->merge,
                         ceil_div<i64>(launch_->merging_warps, kDecodeMergeThreads / 32), &params_);
  }

  Explanation describe() const override {
    return cuda::describe(*launch_, problem_of(queue_.target, call_));
  }

 private:
  // It lies in `room`, or else with the step's plans.
  void add_plan(std::byte* room) {
    const auto point_at = [&](std::byte* memory) {
      const Scratch planned(memory);
      params_.plans = planned[launch_->plans], params_.members = planned[launch_->members];
      params_.lists = planned[launch_->lists];
    };
    const auto plan = [&](std::byte* memory) {
      point_at(memory);
      queue_.stream.launch(launch_->module->plan, call_.launch.requests.count, &params_,
                           call_.mask.words.data());
    };
    const auto key = [&] {
      const SegmentParams& launch = call_.launch;
      return call_.mask.key_with(launch.requests, params_.pages, launch.longest_short, launch.heads,
                                 params_.packed_heads, params_.shares_prefixes,
                                 params_.leaves_room);
    };
    point_at(shared_or_own(call_.paged_keys.step, room, key, launch_->planned.bytes(), plan));
  }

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
