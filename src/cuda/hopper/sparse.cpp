#include "src/codegen/functor.h"
#include "src/common/dtype.h"
#include "src/cuda/hopper/family.h"

namespace foveate::cuda::hopper {
namespace {

class Gathers final : public GatherKernels {
  const char* header() const override { return "kernels/gather/kernel.cuh"; }

  // Rows that take two warpgroups leave no room for values of their own.
  bool takes(const Gather& call, GatherJob /*job*/) const override {
    return !call.selected || fits_a_warpgroup(call.columns(), call.value_columns) ||
           (!call.own_values && call.columns() == 2 * kWidestResult);
  }

  GatherShape laid_out(GatherShape shape, const Target& /*target*/, DType /*dtype*/,
                       int heads) const override {
    shape.unites = shape.selects && fits_a_warpgroup(shape.columns, shape.value_columns);
    const bool may_be_narrow =
        shape.job == GatherJob::kAttend && !shape.unites && !shape.expands() && !shape.is_dense();
    if (may_be_narrow && heads <= kTaskHeads / 2) shape.narrow_heads = heads <= 16 ? 16 : 32;
    return shape;
  }

  TensorMap map_of(const TensorView& heads, const GatherSchedule& schedule) const override {
    return tensor_map(heads, schedule.heads_in_tile(), schedule.task_queries);
  }

  static bool fits_a_warpgroup(int columns, int value_columns) {
    return std::max(columns, value_columns) <= kWidestResult;
  }
};
constexpr Gathers kGathers;

class Indexers final : public IndexerKernels {
  const char* header() const override { return "kernels/indexer/scores.cuh"; }

  std::string element(DType dtype) const override {
    return dtype == DType::kFloat8E4M3 ? "E4M3Pair" : cuda_type(dtype);
  }

  // Three warpgroups share each tile of keys, unless one holds all lists, as in decoding, or
  // they would leave no room for a second stage.
  IndexerShape laid_out(IndexerShape shape, DType dtype, i64 lists, int size) const override {
    shape.warpgroups = 3, shape.columns = round_up(size * size_of(dtype) / 2, 16);
    if (lists <= shape.group_lists() || shape.stages() < 2) shape.warpgroups = 1;
    return shape;
  }

  void add_tensors(IndexerParams& params, const IndexerShape& shape, const TensorView& queries,
                   const TensorView& keys) const override {
    if (shape.by_rows) {
      params.query_rows = rows_of(in_two_bytes(queries));
    } else {
      params.query = tensor_map(in_two_bytes(queries), shape.heads, shape.group_lists());
    }
    if (params.segments > 0) params.key = tensor_map(in_two_bytes(keys), params.piece_keys);
  }
};
constexpr Indexers kIndexers;

}  // namespace

const GatherKernels& gather_kernels() { return kGathers; }
const IndexerKernels& indexer_kernels() { return kIndexers; }

}  // namespace foveate::cuda::hopper
