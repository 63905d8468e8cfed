#include <algorithm>
#include <stdexcept>

#include "src/codegen/functor.h"
#include "src/common/dtype.h"
#include "src/cuda/portable/family.h"

namespace foveate::cuda::portable {
namespace {

constexpr int kWarps = 4;  // Across a gather's columns, and down the indexer's rows.

class Gathers final : public GatherKernels {
  const char* header() const override { return "kernels/portable/gather.cuh"; }

  // More heads read each key less often. A second stage matters less. Only the widest keys with
  // values of their own need a shorter step.
  GatherShape laid_out(GatherShape shape, const Target& target, DType dtype,
                       int heads) const override {
    for (shape.portable_slots = 64 / size_of(dtype); shape.portable_slots >= kWarpRows;
         shape.portable_slots /= 2) {
      for (int strips = heads > kWarpRows && !shape.sums_heads() ? 2 : 1; strips > 0; --strips) {
        for (shape.portable_stages = 2; shape.portable_stages > 0; --shape.portable_stages) {
          shape.warps = {strips, 1, kWarps, size_of(dtype)};
          if (shape.shared_bytes() <= target.shared_bytes) return shape;
        }
      }
    }
    throw std::logic_error("no configuration fits");
  }
};
constexpr Gathers kGathers;

class Indexers final : public IndexerKernels {
  const char* header() const override { return "kernels/portable/indexer.cuh"; }
  std::string element(DType dtype) const override { return cuda_type(dtype); }

  // It widens e4m3 to 16 bits.
  IndexerShape laid_out(IndexerShape shape, DType dtype, i64 /*lists*/, int size) const override {
    shape.warpgroups = 1, shape.columns = round_up(size, 16);
    shape.warps = {kWarps, 1, 1, std::max(size_of(dtype), 2)};
    return shape;
  }
};
constexpr Indexers kIndexers;

}  // namespace

const GatherKernels& gather_kernels() { return kGathers; }
const IndexerKernels& indexer_kernels() { return kIndexers; }

}  // namespace foveate::cuda::portable
