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
    const int columns = call.columns() + (call.own_values ? call.value_columns : 0);
    run_differentiate(team_, call, gradients, allocate<float>(call.key_rows() * columns));
  }

  void attend(const Selected& call) override {
    attend(gather_of(call, make_sets(call)), {call.out.data, call.lse});
  }

  void differentiate(const Selected& call, const SelectedBackward& backward) override {
    differentiate(gather_of(call, make_sets(call)), gather_gradients_of(call, backward));
  }

  Explanation describe(const Selected& call, const SelectedBackward* /*backward*/) override {
    return {.backend = "cpu",
            .config = team_.kernels.name,
            .tile_queries = 1,
            .tile_keys = kTileKeys,
            .packed_heads = std::min(gather_of(call, call.sets()).heads_per_group(), kTileQueries),
            .why_config = "the best that this processor has",
            .route = "gather"};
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
  template <class T>
  T* allocate(i64 count) const {
    return static_cast<T*>(context_.allocate(count * sizeof(T)));
  }

  BlockSets make_sets(const Selected& call) const {
    BlockSets sets = call.sets();
    sets.blocks = allocate<int>(sets.sets() * sets.count);
    sets.lengths = allocate<int>(sets.sets());
    run_sets(team_, {call.lists, call.sight, sets});
    return sets;
  }

  Watch watch_;
  const Context& context_;
  Team team_;
};

}  // namespace

std::unique_ptr<SparseBackend> make_sparse_backend(const Context& context) {
  return std::make_unique<CpuSparseBackend>(context);
}

}  // namespace foveate::cpu
