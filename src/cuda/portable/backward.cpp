#include <algorithm>
#include <tuple>

#include "src/cuda/portable/family.h"
#include "src/cuda/portable/warps.h"
#include "src/cuda/shapes.h"

namespace foveate::cuda::portable {
namespace {

constexpr int kLow = 64, kTall = 128, kHeights[] = {kTall, kLow, 32};
// The rules take no wider tile than the first. Past the second, height gains more than width, and
// below it, separate launches do better than joined ones.
constexpr int kWide = 64, kNarrow = 32;
// In fp32, registers run out. A head of the first size spills in low blocks. All of a wider one's
// gradients leave room for a narrow tile, or past the second size for none.
constexpr int kFp32Head = 64, kWidestJoinedFp32Head = 96;

BackwardShape shape_for(const BackwardProblem& problem, Pass pass, int height, int columns,
                        int stages) {
  // Both of the keys' gradients in one launch leave nothing to gain from slices.
  const bool of_products = pass == Pass::kQuery || pass == Pass::kKey;
  const int sliced =
      pass == Pass::kValue ? problem.value_size : (of_products ? problem.head_size : 1);
  BackwardShape shape{};
  shape.pass = pass, shape.tile_columns = columns, shape.stages = stages;
  shape.warps = warps_for(problem.dtype, sliced, height / kWarpRows);
  return completed(shape, problem);
}

bool fits(const BackwardShape& shape, const Target& target) {
  const int operands = shape.warps.element_bytes == 4 ? 32 + shape.tile_columns : 16;
  return shape.tile_columns <= shape.tile_rows() && block_fits(shape, target) &&
         shape.tile_registers() + operands + registers_beside_tiles(shape) <= kMostRegisters;
}

class Backwards final : public BackwardKernels {
  const char* header() const override { return "kernels/portable/backward.cuh"; }

  bool trades_registers() const override { return false; }
  std::span<const int> heights() const override { return kHeights; }

  std::vector<BackwardShape> candidates(const BackwardProblem& problem, Pass pass,
                                        int height) const override {
    std::vector<BackwardShape> shapes;
    for (const int columns : {128, 64, 32, 16}) {
      for (const int stages : {2, 1}) {
        const BackwardShape shape = shape_for(problem, pass, height, columns, stages);
        if (fits(shape, problem.target)) shapes.push_back(shape);
      }
    }
    return shapes;
  }

  // The largest tiles first.
  std::vector<BackwardShape> by_rule(const BackwardProblem& problem, Pass pass) const override {
    const int fp32_size = problem.dtype == DType::kFloat32 ? problem.head_size : 0;
    if (pass == Pass::kAll && fp32_size > kWidestJoinedFp32Head) return {};
    const int columns = pass == Pass::kAll && fp32_size > kFp32Head ? kNarrow : kWide;
    // Where two low blocks share a multiprocessor, one works while the other waits at a barrier.
    const BackwardShape low = shape_for(problem, pass, kLow, columns, 2);
    const bool in_pairs = round_up(fp32_size, 16) != kFp32Head && fits(low, problem.target) &&
                          blocks_that_fit(low, problem.target) > 1;
    const int tallest = in_pairs || has_fine_rows(problem, pass) ? kLow : kTall;
    std::vector<BackwardShape> shapes = deepest_shapes(problem, pass);
    std::erase_if(shapes, [&](const BackwardShape& shape) {
      return shape.tile_rows() > tallest || shape.tile_columns > kWide ||
             (pass >= Pass::kKeyAndValue && shape.tile_columns < kNarrow);
    });
    std::ranges::sort(shapes, std::greater{}, [](const BackwardShape& shape) {
      return std::tuple{std::min(shape.tile_columns, kNarrow) * shape.tile_rows(),
                        shape.tile_rows(), shape.tile_columns};
    });
    return shapes;
  }
};
constexpr Backwards kBackwards;

}  // namespace

const BackwardKernels& backward_kernels() { return kBackwards; }

}  // namespace foveate::cuda::portable
