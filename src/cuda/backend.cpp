#include "src/cuda/backend.h"

#include <tuple>
#include <vector>

#include "src/cuda/backward.h"
#include "src/cuda/decode.h"
#include "src/cuda/forward.h"
#include "src/cuda/prepare.h"
#include "src/cuda/sparse_modules.h"

namespace foveate::cuda {
namespace {

// `Parts` are the call and, for the backward pass, its Backward.
template <class Launch, class... Parts>
class CudaCall final : public Prepared {
 public:
  CudaCall(const Queue& queue, std::shared_ptr<const Launch> launch, const Parts&... parts)
      : queue_(queue), launch_(std::move(launch)), parts_(parts...) {}

  void run() const override {
    std::apply([&](const Parts&... parts) { cuda::run(queue_, *launch_, parts...); }, parts_);
  }

  Explanation describe() const override {
    const auto problem = [&](const Parts&... parts) { return problem_of(queue_.target, parts...); };
    return cuda::describe(*launch_, std::apply(problem, parts_));
  }

 private:
  const Queue& queue_;
  std::shared_ptr<const Launch> launch_;
  std::tuple<const Parts&...> parts_;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Context& context, const std::string& arch) : queue_(context, arch) {}

  void tabulate(const TabulateParams& params) override {
    queue_.launch_utility(&UtilityModule::tabulate, params.tiling.rows(), params);
  }

  std::vector<TileWord> classify(const BoundFunction& mask, const Tiling& tiling) override {
    std::vector<TileWord> words(word_count(tiling));
    queue_.stream.read(words.data(), build_plan(mask, tiling).words,
                       words.size() * sizeof(TileWord));
    return words;
  }

  void flag_any_kept(const BoundFunction& mask, const Tiling& tiling, Alarm alarm,
                     Fault fault) override {
    flag_any_positive({build_plan(mask, tiling).kept_tiles, tiling.rows(), alarm, fault, 0});
  }

  void flag_any_positive(const AnyPositiveParams& params) override {
    queue_.launch_utility(&UtilityModule::any_positive, ceil_div<i64>(params.count, 32), params);
  }

  void zero(void* memory, std::size_t bytes) override { queue_.stream.zero(memory, bytes); }

  void write_lists(const BoundFunction& mask, const Tiling& tiling,
                   std::span<ListParams> lists) override {
    const i64 squares =
        tiling.slices() * tiling.words_per_row() * tiling.transposed().words_per_row();
    const TransposeParams both{squares > 0 ? build_plan(mask, tiling) : Plan{tiling},
                               queue_.allocate<TileWord>(word_count(tiling.transposed()))};
    queue_.launch_utility(&UtilityModule::transpose, squares, both);
    for (ListParams& list : lists) {
      list.plan.words = list.by_key ? both.transposed : both.plan.words;
      queue_.launch_utility(&UtilityModule::list, list.plan.tiling.rows(), list);
    }
  }

  void write_bits(const BoundFunction& mask, const MaskBits& bits) override {
    Planner(*mask.program, bits.plan.tiling).write_bits(queue_, mask, bits);
  }

  void merge(DType dtype, const MergeParams& params) override {
    queue_.stream.launch(
        merge_module(queue_.target, dtype).kernel,
        ceil_div<i64>(params.rows * params.warps_per_row(), MergeParams::kThreads / 32), &params);
  }

  void append(DType dtype, bool quantizes, const AppendParams& params) override {
    queue_.stream.launch(
        append_module(queue_.target, dtype, quantizes).kernel,
        ceil_div<i64>(params.tokens * params.chunks_per_token(), AppendParams::kThreads), &params);
  }

  void write_segments(const SegmentParams& params) override {
    constexpr i64 kEntriesPerLane = 4;
    const i64 lanes = std::max(params.count(), params.entries_to_check() / kEntriesPerLane);
    queue_.launch_utility(&UtilityModule::segment, lanes / 32 + 1, params);
  }

  std::unique_ptr<Prepared> prepare(const Attention& call) override {
    return std::make_unique<CudaCall<ForwardLaunch, Attention>>(
        queue_, cuda::prepare(queue_.context, problem_of(queue_.target, call), call.sample_mask),
        call);
  }

  std::unique_ptr<Prepared> prepare(const Attention& call, const Backward& backward) override {
    return std::make_unique<CudaCall<BackwardLaunch, Attention, Backward>>(
        queue_,
        cuda::prepare(queue_.context, problem_of(queue_.target, call, backward), call.sample_mask),
        call, backward);
  }

  std::unique_ptr<PreparedDecode> prepare_decode(const Decode& call) override {
    return decodes(queue_.target, call) ? cuda::prepare_decode(queue_, call) : nullptr;
  }

 private:
  Plan build_plan(const BoundFunction& mask, const Tiling& tiling) const {
    const Planner planner(*mask.program, tiling);
    auto* memory = queue_.allocate<std::byte>(planner.bytes());
    planner.build(queue_, {mask}, memory);
    return planner.plan_in(memory);
  }

  Queue queue_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Context& context, const std::string& arch) {
  return std::make_unique<CudaBackend>(context, arch);
}

}  // namespace foveate::cuda
