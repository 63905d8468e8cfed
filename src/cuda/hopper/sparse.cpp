#include "src/codegen/functor.h"
#include "src/common/dtype.h"
#include "src/cuda/hopper/family.h"

namespace foveate::cuda::hopper {
namespace {

class Gathers final : public GatherKernels {
  const char* header() const override { return "kernels/gather/kernel.cuh"; }

  bool takes(const Gather& call, GatherJob /*job*/) const override { return !call.selected; }

  GatherShape laid_out(GatherShape shape, const Target& /*target*/, DType /*dtype*/,
                       int /*heads*/) const override {
    return shape;
  }

  TensorMap map_of(const TensorView& heads, const GatherSchedule& schedule) const override {
    return tensor_map(heads, schedule.heads_in_tile());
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
