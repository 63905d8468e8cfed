#include "src/cuda/shapes.h"

#include <algorithm>
#include <array>
#include <functional>
#include <tuple>

#include "src/common/text.h"
#include "src/cuda/family.h"
#include "src/cuda/fields.h"
#include "src/cuda/fine_tiles.h"

namespace foveate::cuda {
namespace {

constexpr std::array<std::string_view, 8> kPassNames = {"sums", "dq",  "dbias", "dk",
                                                        "dv",   "dkv", "dqkv",  "dskv"};

// Each warp's slice is a whole number of matmul steps.
int padded(int size, const WarpGrid& warps = {}) {
  constexpr int kMatmulDepth = 16;
  return round_up(size, kMatmulDepth * std::max(warps.slices, 1));
}

}  // namespace

ForwardShape completed(ForwardShape shape, const ForwardProblem& problem) {
  shape.head_size = padded(problem.head_size);
  const bool in_halves = shape.warpgroups > 0 && problem.value_size > kWidestResult;
  shape.value_size = padded(ceil_div(problem.value_size, in_halves ? 2 : 1), shape.warps);
  shape.aligned_output = problem.aligned_output;
  shape.drops = problem.drops();
  shape.varlen = problem.varlen, shape.tangents = problem.tangents;
  if (problem.eight_bits) {
    shape.eight_bits = true, shape.plain_score = problem.plain_score;
    shape.head_size = round_up(problem.head_size, kRotatedColumns);
  } else {
    shape.has_ends = problem.has_ends;
    shape.page_size = problem.page_size, shape.e4m3_keys = problem.e4m3_keys;
  }
  if (problem.pools()) {
    shape.run_keys = shape.tile_keys;
    shape.pooled_keys = static_cast<int>(std::gcd<i64>(problem.pooled_block, shape.tile_keys));
  } else {
    shape.line = shape.may_pack() ? 0 : line_for(problem.grain, problem.shape.queries);
    shape.run_keys = run_for(problem.grain, shape.tile_keys,
                             shape.line > 0 || shape.heads > 1 ? kMostRunsOfPatch : kMostRuns);
    // Few queries meet few keys, so it pays to start near the first, unless that takes many copies.
    if (shape.is_cut ||
        (shape.heads > 1 && problem.grain.two_ends && shape.head_size <= shape.tile_keys)) {
      shape.run_keys = run_for(kShortestRun, shape.tile_keys);
    }
  }
  return shape;
}

BackwardShape completed(BackwardShape shape, const BackwardProblem& problem) {
  const Grain& grain = problem.grain;
  // Sums along diagonals take the columns to be consecutive.
  const bool sums = problem.captured_count > 0 && (shape.makes_d_query() || shape.sums_bias());
  shape.run_columns =
      sums ? shape.tile_columns
           : run_for(shape.by_key() ? grain.transposed() : grain, shape.tile_columns);
  shape.line = sums || shape.tile_rows() <= kWarpgroupRows
                   ? 0
                   : line_for(grain, problem.shape_by(shape.by_key()).queries);
  shape.head_size = padded(problem.head_size, shape.warps);
  shape.value_size = padded(problem.value_size, shape.warps);
  if (const int widest = std::max(problem.head_size, problem.value_size);
      shape.paired && widest > kWidestResult) {
    shape.head_size = shape.value_size = round_up(widest, 2 * kSlabColumns);
  }
  shape.plain_score = int{!problem.derives_score};
  shape.drops = int{problem.drops()};
  shape.has_ends = problem.has_ends;
  shape.doubts_keys = problem.after_eight_bits && shape.sums_rows();
  shape.exact_sums = int{sums && problem.deterministic};
  shape.aligned_output = int{problem.aligned_gradients};
  return shape;
}

BackwardShape with_copies(BackwardShape shape) {
  if (shape.warps.portable() || shape.is_wide() || shape.selects() || !shape.makes_rows() ||
      shape.pass == Pass::kAll || shape.pass == Pass::kValue || shape.tile_columns > kSlabColumns) {
    return shape;
  }
  // A warpgroup of a pair has one gradient to address.
  const int beside =
      registers_beside_tiles(shape) / (shape.paired && shape.plain_score != 0 ? 2 : 1);
  const int spare = shape.consumer_registers() - shape.tile_registers() - beside;
  shape.copied_columns = 4 * std::max(spare, 0) / kSlabColumns * kSlabColumns;
  return shape;
}

std::string name_of(const ForwardShape& shape) {
  return tile_name(shape.tile_rows(), shape.tile_keys) + marks_of(shape);
}

std::string name_of(const BackwardShape& shape) {
  return std::string(kPassNames[static_cast<int>(shape.pass)]) + "-" +
         tile_name(shape.tile_rows(), shape.tile_columns) + marks_of(shape);
}

bool names_backward(std::string_view config) {
  return std::ranges::count(kPassNames, config.substr(0, config.find('-'))) > 0;
}

bool has_few_rows(const ForwardProblem& problem) {
  const MaskShape& shape = problem.shape;
  const i64 tasks = shape.batches * shape.heads * ceil_div<i64>(shape.queries, 2 * kWarpgroupRows);
  // Half-size tiles and split keys would put the idle multiprocessors to work.
  const bool half_idle = 2 * tasks <= problem.target.multiprocessors;
  constexpr i64 kKeysToSplitTallTiles = 8192;
  const bool splits_tall_tiles =
      is_long_and_even(problem) && shape.keys >= kKeysToSplitTallTiles && reads_in_place(problem);
  return shape.queries <= kWarpgroupRows ||
         (half_idle && !splits_tall_tiles && !problem.batch_invariant);
}

bool wants_few_rows(const ForwardProblem& problem) {
  return has_few_rows(problem) ||
         (is_fine(problem.grain.queries) && line_for(problem.grain, problem.shape.queries) == 0);
}

bool has_fine_rows(const BackwardProblem& problem, Pass pass) {
  const bool by_key = is_by_key(pass);
  const bool has_patches =
      problem.captured_count == 0 && line_for(problem.grain, problem.shape_by(by_key).queries) > 0;
  return is_fine(by_key ? problem.grain.keys : problem.grain.queries) && !has_patches;
}

std::vector<BackwardShape> allowed_shapes(const BackwardProblem& problem, Pass pass, int height) {
  std::vector<BackwardShape> shapes = problem.family->backward.candidates(problem, pass, height);
  if (problem.deterministic) std::erase_if(shapes, std::mem_fn(&BackwardShape::sums_queries));
  return shapes;
}

std::vector<BackwardShape> deepest_shapes(const BackwardProblem& problem, Pass pass, int height) {
  std::vector<BackwardShape> shapes = allowed_shapes(problem, pass, height);
  const auto tile = [](const BackwardShape& shape) {
    return std::tuple{shape.tile_columns, shape.paired, shape.relays, shape.warps.strips};
  };
  shapes.erase(std::ranges::unique(shapes, {}, tile).begin(), shapes.end());
  return shapes;
}

std::vector<BackwardShape> deepest_shapes(const BackwardProblem& problem, Pass pass) {
  std::vector<BackwardShape> shapes;
  for (const int height : problem.family->backward.heights()) {
    std::ranges::copy(deepest_shapes(problem, pass, height), std::back_inserter(shapes));
  }
  return shapes;
}

}  // namespace foveate::cuda
