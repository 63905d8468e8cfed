#include <algorithm>
#include <optional>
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

// How the warps share out a tile.
enum class Warps {
  kOneStrip,
  kTwoStrips,  // Four warps on a tall tile. They load less from shared memory for each product.
  kPaired      // Eight, of which two have the same rows, and each half of their gradients.
};

struct Division {
  int height, columns, stages;
  Warps warps = Warps::kOneStrip;
};

bool is_possible(const BackwardProblem& problem, Pass pass, const Division& division) {
  if (division.columns > division.height || pass == Pass::kStoring) return false;
  if (division.warps == Warps::kOneStrip) return true;
  if (division.columns < kNarrow || division.columns > kWide ||
      std::max(problem.head_size, problem.value_size) > kWidestResult) {
    return false;
  }
  if (division.warps == Warps::kPaired) {
    return pass >= Pass::kKeyAndValue && division.height >= kLow;
  }
  return division.height == kTall && pass != Pass::kSums && problem.dtype != DType::kFloat32;
}

bool fits(const BackwardShape& shape, const Target& target) {
  const int operands = shape.warps.element_bytes == 4 ? 32 + shape.tile_columns : 16;
  return block_fits(shape, target) &&
         shape.tile_registers() + operands + registers_beside_tiles(shape) <= kMostRegisters;
}

std::optional<BackwardShape> shape_for(const BackwardProblem& problem, Pass pass,
                                       const Division& division) {
  if (!is_possible(problem, pass, division)) return {};
  // Both of the keys' gradients in one launch leave nothing to gain from slices.
  const bool of_products = pass == Pass::kQuery || pass == Pass::kKey;
  const int sliced =
      pass == Pass::kValue ? problem.value_size : (of_products ? problem.head_size : 1);
  const int strips = division.warps == Warps::kOneStrip ? 1 : division.height / kLow;
  BackwardShape shape{};
  shape.pass = pass, shape.tile_columns = division.columns, shape.stages = division.stages;
  shape.warps = warps_for(problem.dtype, sliced, division.height / kWarpRows / strips, strips);
  if (division.warps == Warps::kPaired) shape.paired = true, shape.warps.slices = 2;
  shape = copying_if_room(completed(shape, problem), problem.target);
  return fits(shape, problem.target) ? std::optional(shape) : std::nullopt;
}

// The largest tiles first.
std::vector<BackwardShape> with_one_strip(const BackwardProblem& problem, Pass pass) {
  const int fp32_size = problem.dtype == DType::kFloat32 ? problem.head_size : 0;
  if (pass >= Pass::kKeyAndValue && fp32_size > kWidestJoinedFp32Head) return {};
  const int columns = pass == Pass::kAll && fp32_size > kFp32Head ? kNarrow : kWide;
  // Where two low blocks share a multiprocessor, one works while the other waits at a barrier.
  const auto low = shape_for(problem, pass, {kLow, columns, 2});
  const bool two_fit =
      round_up(fp32_size, 16) != kFp32Head && low && blocks_that_fit(*low, problem.target) > 1;
  const int tallest = two_fit || has_fine_rows(problem, pass) ? kLow : kTall;
  std::vector<BackwardShape> shapes = deepest_shapes(problem, pass);
  std::erase_if(shapes, [&](const BackwardShape& shape) {
    return shape.paired || shape.warps.strips > 1 || shape.tile_rows() > tallest ||
           shape.tile_columns > kWide ||
           (pass >= Pass::kKeyAndValue && shape.tile_columns < kNarrow);
  });
  std::ranges::sort(shapes, std::greater{}, [](const BackwardShape& shape) {
    return std::tuple{std::min(shape.tile_columns, kNarrow) * shape.tile_rows(), shape.tile_rows(),
                      shape.tile_columns};
  });
  return shapes;
}

// The best of which a multiprocessor holds eight warps.
std::optional<BackwardShape> with_two_strips(const BackwardProblem& problem, Pass pass) {
  if (problem.dtype == DType::kFloat32 || has_fine_rows(problem, pass)) return {};
  std::vector<Division> divisions{{kTall, kWide, 2, Warps::kTwoStrips},
                                  {kTall, kNarrow, 2, Warps::kTwoStrips}};
  // Pairs are for heads too wide for those, and must not pad them.
  const auto halves = [](int size) { return round_up(size, 16) % 32 == 0; };
  if (!shape_for(problem, pass, divisions.back()) && halves(problem.head_size) &&
      halves(problem.value_size)) {
    divisions = {{kTall, kWide, 2, Warps::kPaired}, {kTall, kWide, 1, Warps::kPaired}};
  }
  for (const Division& division : divisions) {
    const auto shape = shape_for(problem, pass, division);
    if (shape && blocks_that_fit(*shape, problem.target) * shape->threads() == kMostThreads) {
      return shape;
    }
  }
  return {};
}

// For heads whose two gradients exceed one warp's registers.
std::vector<BackwardShape> in_low_pairs(const BackwardProblem& problem, Pass pass) {
  std::vector<BackwardShape> shapes;
  for (const int columns : {kWide, kNarrow}) {
    const auto deep = shape_for(problem, pass, {kLow, columns, 2, Warps::kPaired}),
               shallow = shape_for(problem, pass, {kLow, columns, 1, Warps::kPaired});
    // A second stage gains less than a copy of the rows.
    const auto& best = deep && !deep->warps.reads_in_place() ? deep : shallow;
    if (best) shapes.push_back(*best);
  }
  return shapes;
}

class Backwards final : public BackwardKernels {
  const char* header() const override { return "kernels/portable/backward.cuh"; }

  bool trades_registers() const override { return false; }
  std::span<const int> heights() const override { return kHeights; }

  std::vector<BackwardShape> candidates(const BackwardProblem& problem, Pass pass,
                                        int height) const override {
    std::vector<BackwardShape> shapes;
    for (const int columns : {128, 64, 32, 16}) {
      for (const Warps warps : {Warps::kTwoStrips, Warps::kPaired, Warps::kOneStrip}) {
        for (const int stages : {2, 1}) {
          const auto shape = shape_for(problem, pass, {height, columns, stages, warps});
          if (shape) shapes.push_back(*shape);
        }
      }
    }
    return shapes;
  }

  std::vector<BackwardShape> by_rule(const BackwardProblem& problem, Pass pass) const override {
    if (pass == Pass::kAll && problem.deterministic) return {};
    std::vector<BackwardShape> shapes = with_one_strip(problem, pass);
    if (shapes.empty()) return in_low_pairs(problem, pass);
    if (const auto best = with_two_strips(problem, pass)) shapes.insert(shapes.begin(), *best);
    return shapes;
  }
};
constexpr Backwards kBackwards;

}  // namespace

const BackwardKernels& backward_kernels() { return kBackwards; }

}  // namespace foveate::cuda::portable
