#include "src/cuda/portable/family.h"
#include "src/cuda/portable/warps.h"
#include "src/cuda/shapes.h"

namespace foveate::cuda::portable {
namespace {

struct Layout {
  int warps, strips, tile_keys, stages = 1;
};

// Best first. Two strips halve a warp's loads from shared memory.
constexpr Layout kForManyRows[] = {{4, 2, 64}, {8, 1, 64}, {4, 1, 64},
                                   {4, 1, 32}, {2, 1, 32}, {2, 1, 16}};
constexpr auto kForFewRows = std::span(kForManyRows).subspan(2);
constexpr Layout kForTangents[] = {{8, 1, 32}, {4, 1, 32}, {4, 1, 16}, {2, 1, 16}};
// The first two, with a second stage.
constexpr Layout kDeep[] = {{4, 2, 64, 2}}, kLagging[] = {{8, 1, 64, 2}};
// Narrower tiles spend most of a step at its barriers.
constexpr int kFewKeys = 32;

bool fits(const ForwardShape& shape, const Target& target) {
  const WarpGrid& warps = shape.warps;
  // In fp32, each operand takes four times the registers.
  const int tiles = shape.twins() * warps.strips *
                    (shape.value_size / warps.slices + shape.tile_keys * warps.element_bytes / 2) /
                    2;
  return block_fits(shape, target) &&
         tiles + kRegistersBesideTiles * warps.element_bytes <= kMostRegisters;
}

// Narrower values leave a warp the registers for two strips of its own. Unless half of the warps
// lag, the wait for the other warp costs more than the loads that it saves.
ForwardShape trading_if_room(const ForwardShape& shape, const Target& target) {
  constexpr int kWidestForTwoStrips = 128, kColumnsOfTwoSteps = 32;
  const WarpGrid& warps = shape.warps;
  ForwardShape trading = shape;
  trading.trades_weights = shape.lags() && warps.element_bytes == 2 &&
                           warps.strips * warps.slices == 1 && !shape.tangents &&
                           shape.value_size > kWidestForTwoStrips &&
                           shape.value_size % kColumnsOfTwoSteps == 0;
  return if_room(trading, shape, target);
}

std::vector<ForwardShape> those_that_fit(const ForwardProblem& problem,
                                         std::span<const Layout> layouts) {
  std::vector<ForwardShape> shapes;
  for (const Layout& layout : layouts) {
    if (problem.tangents && layout.strips > 1) continue;
    ForwardShape shape{};
    shape.warps = warps_for(problem.dtype, problem.value_size * (problem.tangents ? 2 : 1),
                            layout.warps, layout.strips);
    shape.tile_keys = layout.tile_keys;
    if (layout.stages > 1) shape.stages = layout.stages;
    shape = copying_if_room(completed(shape, problem), problem.target);
    shape = trading_if_room(shape, problem.target);
    shape.blocks_per_sm = blocks_that_fit(shape, problem.target);
    if (fits(shape, problem.target)) shapes.push_back(shape);
  }
  return shapes;
}

class Forwards final : public ForwardKernels {
  const char* header() const override { return "kernels/portable/forward.cuh"; }

  std::vector<ForwardShape> candidates(const ForwardProblem& problem) const override {
    std::vector<Layout> layouts;
    for (const auto& [warps, strips] : {std::pair{4, 2}, {8, 1}, {4, 1}, {2, 1}}) {
      for (const int keys : {128, 64, 32, 16}) {
        for (const int stages : {2, 1}) layouts.push_back({warps, strips, keys, stages});
      }
    }
    return those_that_fit(problem, layouts);
  }

  std::vector<ForwardShape> by_rule(const ForwardProblem& problem, bool few_rows) const override {
    if (problem.tangents) return those_that_fit(problem, kForTangents);
    if (few_rows) return those_that_fit(problem, kForFewRows);
    std::vector<ForwardShape> shapes = those_that_fit(problem, kForManyRows);
    // Its second stage is worth less than a second block.
    const std::vector<ForwardShape> deep = those_that_fit(problem, kDeep);
    if (!deep.empty() && deep.front().blocks_per_sm == shapes.front().blocks_per_sm) {
      shapes.front() = deep.front();
    }
    const std::vector<ForwardShape> lagging = those_that_fit(problem, kLagging);
    if (!lagging.empty() && lagging.front().trades_weights) {
      shapes.insert(shapes.begin(), lagging.front());
    }
    return shapes;
  }

  bool is_last_resort(const ForwardShape& shape, bool /*few_rows*/) const override {
    return shape.tile_keys < kFewKeys;
  }
};
constexpr Forwards kForwards;

}  // namespace

const ForwardKernels& forward_kernels() { return kForwards; }

}  // namespace foveate::cuda::portable
