// The back ends through which the tuner sees a call's launches. They run nothing.
#include "src/cuda/backend.h"
#include "src/cuda/backward.h"
#include "src/cuda/decode.h"
#include "src/cuda/forward.h"
#include "src/cuda/gather.h"
#include "src/cuda/indexer.h"
#include "src/cuda/prepare.h"
#include "src/cuda/selected.h"

namespace foveate::cuda {
namespace {

class Idle final : public Prepared, public PreparedDecode {
  void run() const override {}
  void start() override {}
  void finish() override {}
  Explanation describe() const override { return {.backend = "none"}; }
};

class Surveyor final : public Backend {
 public:
  Surveyor(const Context& context, const std::string& arch) : queue_(context, arch) {}

  std::unique_ptr<Prepared> prepare(const Attention& call) override {
    if (call.worth_tuning) {
      survey(queue_.context, problem_of(queue_.target, call), call.sample_mask);
    }
    return std::make_unique<Idle>();
  }

  std::unique_ptr<Prepared> prepare(const Attention& call, const Backward& backward) override {
    survey(queue_.context, problem_of(queue_.target, call, backward), call.sample_mask);
    return std::make_unique<Idle>();
  }

  std::unique_ptr<PreparedDecode> prepare_decode(const Decode& call) override {
    if (!decodes(queue_.target, call)) return nullptr;
    survey(queue_.context, problem_of(queue_.target, call));
    return std::make_unique<Idle>();
  }

  // None of these is tuned.
  void tabulate(const TabulateParams&) override {}
  std::vector<TileWord> classify(const BoundFunction&, const Tiling&) override { return {}; }
  void flag_any_kept(const BoundFunction&, const Tiling&, Alarm, Fault) override {}
  void flag_any_positive(const AnyPositiveParams&) override {}
  void zero(void*, std::size_t) override {}
  void write_lists(const BoundFunction&, const Tiling&, std::span<ListParams>) override {}
  void write_bits(const BoundFunction&, const MaskBits&) override {}
  void write_segments(const SegmentParams&) override {}
  void merge(DType /*dtype*/, const MergeParams& /*params*/) override {}
  void append(DType, bool, const AppendParams&) override {}

 private:
  Queue queue_;
};

class SparseSurveyor final : public SparseBackend {
 public:
  SparseSurveyor(const Context& context, const std::string& arch) : queue_(context, arch) {}

  void attend(const Gather& call, const SparseResults& results) override {
    survey(queue_.context,
           problem_of(queue_.target, call, GatherJob::kAttend, results.out != nullptr));
  }

  void sum_heads(const Gather& call, GatherJob job, const float*, float*) override {
    survey(queue_.context, problem_of(queue_.target, call, job));
  }

  void differentiate(const Gather& call, const GatherGradients& gradients) override {
    survey(queue_.context, problem_of(queue_.target, call, gradients.job()));
  }

  void attend(const Selected& call) override { describe(call, nullptr); }
  void differentiate(const Selected& call, const SelectedBackward& backward) override {
    describe(call, &backward);
  }
  Explanation describe(const Selected& call, const SelectedBackward* backward) override {
    route_for(queue_.target, call, backward).survey(queue_, call, backward);
    return {.backend = "none"};
  }

  void index(const Indexing& call) override {
    survey(queue_.context, problem_of(queue_.target, call));
  }

  void quantize(DType, const QuantizeParams&) override {}
  void select(const SelectParams&) override {}

 private:
  Queue queue_;
};

}  // namespace

std::unique_ptr<Backend> make_surveyor(const Context& context, const std::string& arch) {
  return std::make_unique<Surveyor>(context, arch);
}

std::unique_ptr<SparseBackend> make_sparse_surveyor(const Context& context,
                                                    const std::string& arch) {
  return std::make_unique<SparseSurveyor>(context, arch);
}

}  // namespace foveate::cuda
