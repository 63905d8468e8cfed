#include "src/common/dtype.h"
#include "src/cpu/backend.h"
#include "src/cpu/parallel.h"
#include "src/cpu/sparse.h"

namespace foveate::cpu {
namespace {

class CpuSparseBackend final : public SparseBackend {
 public:
  explicit CpuSparseBackend(const Context& context)
      : watch_(context), context_(context), team_{*supported_kernels().front(), context.threads} {}

  void attend(const Gather& call, const SparseResults& results) override {
    run_attend(team_, call, results);
  }

  void sum_heads(const Gather& call, GatherJob job, const float* per_row,
                 float* per_slot) override {
    run_sum_heads(team_, call, job, per_row, per_slot);
  }

  void differentiate(const Gather& call, const GatherGradients& gradients) override {
    void* key_sums = context_.allocate(call.key_rows() * call.columns() * sizeof(float));
    run_differentiate(team_, call, gradients, static_cast<float*>(key_sums));
  }

  void quantize(DType dtype, const QuantizeParams& params) override {
    share_items(team_.threads, params.rows, [&] {
      return [&](i64 row) {
        float values[kMlaKeySize];
        const u8* from = static_cast<const u8*>(params.from) + row * params.stride * size_of(dtype);
        team_.kernels.widen(values, from, dtype, 1, kMlaKeySize, 0, 1);
        team_.kernels.quantize(params.to[row], values);
      };
    });
  }

  void index(const Indexing& call) override { run_indexer(team_, call); }
  void select(const SelectParams& params) override { run_select(team_, params); }

 private:
  Watch watch_;
  const Context& context_;
  Team team_;
};

}  // namespace

std::unique_ptr<SparseBackend> make_sparse_backend(const Context& context) {
  return std::make_unique<CpuSparseBackend>(context);
}

}  // namespace foveate::cpu
