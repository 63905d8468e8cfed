#include "src/cuda/indexer.h"

#include <bit>
#include <limits>
#include <numeric>

#include "src/common/text.h"
#include "src/cuda/fields.h"

namespace foveate::cuda {
namespace {

// Queries go through in chunks whose scores fit here.
constexpr i64 kScratchBytes = 255 << 20;

// Groups that share their keys share a tile too, which matters when there are few queries.
int groups_together(const IndexerProblem& problem, const IndexerShape& shape) {
  const bool can = shape.by_rows && !problem.grouped_keys && problem.groups <= shape.group_lists();
  return can ? problem.groups : 1;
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
  for (IndexerShape shape = indexer_shape(problem); shape.warpgroups > 0; --shape.warpgroups) {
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

IndexerShape indexer_shape(const IndexerProblem& problem) {
  constexpr int kFewestInColumns = 8, kMostInRows = 16;
  IndexerShape shape{};
  shape.heads = static_cast<int>(std::bit_ceil<u32>(problem.heads));
  const bool pools = problem.block_size > 1 && IndexerShape::kStageKeys % problem.block_size == 0;
  shape.by_rows = shape.heads < kFewestInColumns || (pools && shape.heads <= kMostInRows);
  shape.rectifies = problem.activation == IndexActivation::kRelu;
  shape.exponentiates = problem.activation == IndexActivation::kSoftmax;
  if (shape.by_rows) {
    shape.scaled = problem.scaled;
    if (pools) shape.block_size = problem.block_size, shape.sums_blocks = problem.sums_blocks;
  } else if (problem.groups > 1) {
    shape.spare_heads = shape.heads - problem.heads;
  }
  const i64 lists = i64{problem.queries} * groups_together(problem, shape);
  return problem.family->indexer.laid_out(shape, problem.dtype, lists, problem.size);
}

IndexerLaunch make_launch(const IndexerProblem& problem, const tune::Config& config) {
  IndexerLaunch launch;
  launch.family = problem.family;
  const IndexerShape& shape = launch.shape = shape_named(problem, config.kernel);
  launch.config = config.with_kernel(name_of(shape));
  launch.module = indexer_module(problem.target, *problem.family, problem.dtype, shape, config);

  const int together = groups_together(problem, shape);
  const int tile_queries =
      std::min(shape.warpgroups * shape.group_lists() / together, problem.queries);
  const int tiles_per_stream = ceil_div(problem.queries, tile_queries);
  const i64 tiles = launch.tiles = problem.batches * (problem.groups / together) * tiles_per_stream;
  if (tiles > std::numeric_limits<int>::max()) {
    throw ValueError(
        concat("this call has ", tiles, " tiles of queries but must have fewer than 2^31"));
  }
  const i64 keys = std::max(problem.keys, 1), tile_lists = i64{tile_queries} * together;
  launch.blocks = ceil_div<i64>(keys, problem.block_size);
  const i64 stride = round_up<i64>(keys, IndexerShape::kStageKeys) / shape.block_size;
  const i64 pooled_later = problem.block_size > shape.block_size ? launch.blocks : 0;
  const i64 tile_bytes = tile_lists * (stride + pooled_later) * i64{sizeof(float)};
  const i64 chunk = ceil_div(tiles, ceil_div(tiles, std::max<i64>(1, kScratchBytes / tile_bytes)));
  launch.rows = {nullptr,          stride, problem.queries,         tile_queries,
                 tiles_per_stream, 0,      static_cast<u32>(chunk), problem.groups,
                 together};
  launch.scores = launch.scratch.reserve<float>(chunk * tile_lists * stride);
  launch.block_scores = launch.scratch.reserve<float>(chunk * tile_lists * pooled_later);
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
  const auto scratch = queue.take(launch.scratch);
  IndexerParams params{};
  params.scores = launch.rows;
  params.scores.data = scratch[launch.scores];
  params.candidates = call.candidates;
  params.pages = call.pages;
  params.per_head = call.per_head;
  params.scales = call.scales;
  params.softmax_scale = call.softmax_scale;
  params.heads = call.heads();
  params.key_groups = static_cast<int>(call.k.sizes[0]);
  params.piece_keys = launch.piece_keys;
  params.segment_keys = launch.segment_keys;
  params.segments = ceil_div<u32>(call.candidates.horizon.keys, params.segment_keys);
  params.query_rows = rows_of(call.q), params.key_rows = rows_of(call.k);
  launch.family->indexer.add_tensors(params, launch.shape, call.q, call.k);
  const int tiles_per_block = launch.family->tiles_per_block(launch.config.tiles);
  for (i64 first = 0; first < launch.tiles; first += launch.rows.tiles) {
    params.scores.first_tile = static_cast<u32>(first);
    params.scores.tiles = static_cast<u32>(std::min<i64>(launch.rows.tiles, launch.tiles - first));
    if (const i64 tasks = i64{params.scores.tiles} * params.segments; tasks > 0) {
      queue.stream.launch(launch.module.kernel,
                          count_blocks(tasks, launch.workers, tiles_per_block), &params);
    }
    ScoreRows blocks = params.scores;
    if (call.rule.block_size > launch.shape.block_size) {
      blocks.data = scratch[launch.block_scores], blocks.stride = launch.blocks;
      const PoolParams pool{params.scores, blocks, call.candidates, call.rule.block_size,
                            call.pooling};
      queue.stream.launch(pool_module(queue.target).kernel, i64{blocks.tiles} * blocks.tile_lists(),
                          &pool);
    }
    launch_select(queue, {blocks, call.candidates, call.pages, call.as_slots, call.rule,
                          call.chosen, call.alarm});
  }
}

void launch_select(const Queue& queue, const SelectParams& params) {
  const i64 rows = i64{params.scores.tiles} * params.scores.tile_lists();
  const i64 blocks = ceil_div<i64>(params.candidates.horizon.keys, params.rule.block_size);
  if (blocks <= kShortRow && params.pages.table == nullptr) {
    queue.stream.launch(short_select_module(queue.target).kernel,
                        ceil_div<i64>(rows, kShortSelectThreads / 32), &params);
  } else {
    queue.stream.launch(select_module(queue.target).kernel, rows, &params);
  }
}

}  // namespace foveate::cuda
