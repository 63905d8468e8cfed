#include "src/cuda/backend.h"
#include "src/cuda/gather.h"
#include "src/cuda/indexer.h"
#include "src/cuda/prepare.h"
#include "src/cuda/selected.h"

namespace foveate::cuda {
namespace {

class CudaSparseBackend final : public SparseBackend {
 public:
  CudaSparseBackend(const Context& context, const std::string& arch) : queue_(context, arch) {}

  void attend(const Gather& call, const SparseResults& results) override {
    run(queue_, *launch_for(call, GatherJob::kAttend, results.out != nullptr), call, results);
  }

  void sum_heads(const Gather& call, GatherJob job, const float* per_row,
                 float* per_slot) override {
    run(queue_, *launch_for(call, job), call, per_row, per_slot);
  }

  void differentiate(const Gather& call, const GatherGradients& gradients) override {
    run(queue_, *launch_for(call, gradients.job()), call, gradients);
  }

  void attend(const Selected& call) override {
    route_for(queue_.target, call, nullptr).attend(queue_, call, make_sets(queue_, call));
  }

  void differentiate(const Selected& call, const SelectedBackward& backward) override {
    route_for(queue_.target, call, &backward)
        .differentiate(queue_, call, make_sets(queue_, call), backward);
  }

  Explanation describe(const Selected& call, const SelectedBackward* backward) override {
    sets_module(queue_.target);
    return route_for(queue_.target, call, backward).describe(queue_, call, backward);
  }

  void quantize(DType dtype, const QuantizeParams& params) override {
    queue_.stream.launch(quantize_module(queue_.target, dtype).kernel,
                         ceil_div<i64>(params.rows, kQuantizeThreads / 32), &params);
  }

  void index(const Indexing& call) override {
    run(queue_, *prepare(queue_.context, problem_of(queue_.target, call)), call);
  }

  void select(const SelectParams& params) override { launch_select(queue_, params); }

 private:
  std::shared_ptr<const GatherLaunch> launch_for(const Gather& call, GatherJob job,
                                                 bool has_output = true) const {
    return prepare(queue_.context, problem_of(queue_.target, call, job, has_output));
  }

  Queue queue_;
};

}  // namespace

std::unique_ptr<SparseBackend> make_sparse_backend(const Context& context,
                                                   const std::string& arch) {
  return std::make_unique<CudaSparseBackend>(context, arch);
}

}  // namespace foveate::cuda
