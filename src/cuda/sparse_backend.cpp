#include "src/cuda/backend.h"
#include "src/cuda/gather.h"
#include "src/cuda/indexer.h"
#include "src/cuda/sparse_modules.h"

namespace foveate::cuda {
namespace {

class CudaSparseBackend final : public SparseBackend {
 public:
  explicit CudaSparseBackend(const Context& context)
      : queue_{context, target_of(context.device, context.stream), jit::Stream(context.stream)},
        scope_(context.device) {}

  void attend(const Gather& call, const SparseResults& results) override {
    launch_attend(queue_, call, results);
  }

  void sum_heads(const Gather& call, GatherJob job, const float* per_row,
                 float* per_slot) override {
    launch_sum_heads(queue_, call, job, per_row, per_slot);
  }

  void differentiate(const Gather& call, const GatherGradients& gradients) override {
    launch_differentiate(queue_, call, gradients);
  }

  void quantize(DType dtype, const QuantizeParams& params) override {
    queue_.stream.launch(quantize_module(queue_.target, dtype).kernel,
                         ceil_div<i64>(params.rows, kQuantizeThreads / 32), &params);
  }

  void index(const Indexing& call) override { launch_indexer(queue_, call); }

  void select(const SelectParams& params) override { launch_select(queue_, params); }

 private:
  Queue queue_;
  jit::DeviceScope scope_;
};

}  // namespace

std::unique_ptr<SparseBackend> make_sparse_backend(const Context& context) {
  return std::make_unique<CudaSparseBackend>(context);
}

}  // namespace foveate::cuda
