#include "src/cuda/indexer.h"

#include <limits>
#include <numeric>

#include "src/common/text.h"
#include "src/cuda/fields.h"

namespace foveate::cuda {
namespace {

// Queries go through in chunks whose scores fit here.
constexpr i64 kScratchBytes = 255 << 20;

TensorView with_four_axes(TensorView k) {
  k.sizes = {1, k.sizes[0], k.sizes[1], k.sizes[2]};
  k.strides = {0, k.strides[0], k.strides[1], 1};
  return k;
}

// Long enough to pay for fetching the queries, and short enough for the workers to end together.
u32 segment_keys_for(i64 tiles, i64 keys, int workers, int tuned) {
  constexpr i64 kTasksPerWorker = 8, kShortest = 1024, kLongest = 16384;
  const i64 segments = tuned > 0 ? tuned : ceil_div(kTasksPerWorker * workers, tiles);
  return static_cast<u32>(std::clamp(
      round_up<i64>(ceil_div(keys, segments), IndexerShape::kStageKeys), kShortest, kLongest));
}

// For its heads and keys, such as "384x128".
std::string name_of(const IndexerShape& shape) {
  return tile_name(shape.warpgroups * IndexerShape::kGroupHeads, IndexerShape::kStageKeys) +
         marks_of(shape);
}

// The rules' choice is the first.
std::vector<IndexerShape> candidates(const IndexerProblem& problem) {
  std::vector<IndexerShape> shapes;
  for (IndexerShape shape = indexer_shape(*problem.family, problem.dtype, problem.queries,
                                          problem.heads, problem.size);
       shape.warpgroups > 0; --shape.warpgroups) {
    shapes.push_back(shape);
  }
  return shapes;
}

IndexerShape shape_named(const IndexerProblem& problem, const std::string& name) {
  for (const IndexerShape& shape : candidates(problem)) {
    if (name.empty() || name == name_of(shape)) return shape;
  }
  throw ValueError(concat("the indexer has no kernel ", name));
}

}  // namespace

IndexerLaunch make_launch(const IndexerProblem& problem, const tune::Config& config) {
  IndexerLaunch launch;
  launch.family = problem.family;
  const IndexerShape& shape = launch.shape = shape_named(problem, config.kernel);
  launch.config = config.with_kernel(name_of(shape));
  launch.module = indexer_module(problem.target, *problem.family, problem.dtype, shape, config);

  const int tile_queries = std::min(shape.warpgroups * shape.group_queries(), problem.queries);
  const int tiles_per_batch = ceil_div(problem.queries, tile_queries);
  const i64 tiles = launch.tiles = problem.batches * tiles_per_batch;
  if (tiles > std::numeric_limits<int>::max()) {
    throw ValueError(
        concat("this call has ", tiles, " tiles of queries but must have fewer than 2^31"));
  }
  const i64 stride = round_up<i64>(std::max(problem.keys, 1), IndexerShape::kStageKeys),
            tile_scores = tile_queries * stride;
  const i64 most_tiles = std::max<i64>(1, kScratchBytes / (tile_scores * i64{sizeof(float)}));
  const i64 chunk = ceil_div(tiles, ceil_div(tiles, most_tiles));
  launch.rows = {nullptr,         stride, problem.queries,        tile_queries,
                 tiles_per_batch, 0,      static_cast<u32>(chunk)};
  launch.scores = launch.scratch.reserve<float>(chunk * tile_scores);
  launch.workers = problem.target.multiprocessors * shape.blocks_per_sm();
  launch.piece_keys = std::gcd(problem.page_size, IndexerShape::kStageKeys);
  launch.segment_keys = segment_keys_for(chunk, problem.keys, launch.workers, config.splits);
  return launch;
}

tune::Alternatives alternatives_to(const tune::Config& /*config*/, const IndexerProblem& problem) {
  tune::Alternatives others{.knobs = {.splits = {1, 4, 16, 64},
                                      .tiles = {1},
                                      .max_registers = {kRegistersForThreeWarpgroups}}};
  for (const IndexerShape& shape : candidates(problem)) others.kernels.push_back(name_of(shape));
  return others;
}

void run(const Queue& queue, const IndexerLaunch& launch, const Indexing& call) {
  const TensorView keys = with_four_axes(call.k);
  IndexerParams params{};
  params.scores = launch.rows;
  params.scores.data = queue.take(launch.scratch)[launch.scores];
  params.candidates = call.candidates;
  params.pages = call.pages;
  params.weights = call.weights;
  params.scales = call.scales;
  params.heads = static_cast<int>(call.q.sizes[2]);
  params.piece_keys = launch.piece_keys;
  params.segment_keys = launch.segment_keys;
  params.segments = ceil_div<u32>(call.candidates.horizon.keys, params.segment_keys);
  params.query_rows = rows_of(call.q), params.key_rows = rows_of(keys);
  launch.family->indexer.add_tensors(params, launch.shape, call.q, keys);
  const int tiles_per_block = launch.family->tiles_per_block(launch.config.tiles);
  for (i64 first = 0; first < launch.tiles; first += launch.rows.tiles) {
    params.scores.first_tile = static_cast<u32>(first);
    params.scores.tiles = static_cast<u32>(std::min<i64>(launch.rows.tiles, launch.tiles - first));
    if (const i64 tasks = i64{params.scores.tiles} * params.segments; tasks > 0) {
      queue.stream.launch(launch.module.kernel,
                          count_blocks(tasks, launch.workers, tiles_per_block), &params);
    }
    launch_select(queue, {params.scores, call.candidates, call.pages, call.as_slots, call.topk,
                          call.chosen, call.alarm});
  }
}

void launch_select(const Queue& queue, const SelectParams& params) {
  const i64 rows = i64{params.scores.tiles} * params.scores.tile_queries;
  if (params.candidates.horizon.keys <= kShortRow && params.pages.table == nullptr) {
    queue.stream.launch(short_select_module(queue.target).kernel,
                        ceil_div<i64>(rows, kShortSelectThreads / 32), &params);
  } else {
    queue.stream.launch(select_module(queue.target).kernel, rows, &params);
  }
}

}  // namespace foveate::cuda
