#include "src/cuda/indexer.h"

#include <limits>
#include <numeric>

#include "src/cuda/sparse_modules.h"
#include "src/cuda/tensor_maps.h"
#include "src/cuda/tuning_keys.h"

namespace foveate::cuda {
namespace {

// Queries go through in chunks whose scores fit here.
constexpr i64 kScratchBytes = 255 << 20;

// TMA moves e4m3 as pairs.
TensorView in_two_bytes(TensorView tensor) {
  if (size_of(tensor.dtype) == 2) return tensor;
  tensor.sizes[3] /= 2;
  for (int axis = 0; axis < 3; ++axis) tensor.strides[axis] /= 2;
  return tensor;
}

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

struct ChosenIndexer {
  IndexerShape shape;
  SparseModule module;
  tune::Config config;
};

// A kernel is named for its heads and keys, such as "384x128".
ChosenIndexer choose_indexer(const Queue& queue, const Indexing& call) {
  const TensorView& q = call.q;
  const IndexerShape tallest =
      indexer_shape(queue.target, q.dtype, q.sizes[1], q.sizes[2], q.sizes[3]);
  const auto name = [](int warpgroups) {
    return concat(warpgroups * IndexerShape::kGroupHeads, "x", IndexerShape::kStageKeys);
  };
  ChosenIndexer chosen{tallest, {}, {}};
  const auto build = [&](const tune::Config& config) {
    int& warpgroups = chosen.shape.warpgroups = tallest.warpgroups;
    while (!config.kernel.empty() && config.kernel != name(warpgroups)) {
      if (--warpgroups == 0) throw ValueError(concat("the indexer has no kernel ", config.kernel));
    }
    chosen.module = indexer_module(queue.target, q.dtype, chosen.shape, config);
    return name(warpgroups);
  };
  const auto alternatives = [&](const tune::Config&) {
    tune::Alternatives others{
        .knobs = {.splits = {1, 4, 16, 64}, .tiles = {1}, .max_registers = {168}}};
    for (int warpgroups = tallest.warpgroups; warpgroups > 0; --warpgroups) {
      others.kernels.push_back(name(warpgroups));
    }
    return others;
  };
  chosen.config = tune::choose(queue.context, queue.target.device, {},
                               tuning_key(call, queue.target), build, alternatives)
                      .config;
  return chosen;
}

}  // namespace

void launch_select(const Queue& queue, const SelectParams& params) {
  const i64 rows = i64{params.scores.tiles} * params.scores.tile_queries;
  if (params.candidates.horizon.keys <= kShortRow && params.pages.table == nullptr) {
    queue.stream.launch(short_select_module(queue.target).kernel,
                        ceil_div<i64>(rows, kShortSelectThreads / 32), &params);
  } else {
    queue.stream.launch(select_module(queue.target).kernel, rows, &params);
  }
}

void launch_indexer(const Queue& queue, const Indexing& call) {
  const TensorView& q = call.q;
  const auto [shape, module, config] = choose_indexer(queue, call);
  if (tune::is_survey(queue.context)) return;
  const int queries = static_cast<int>(q.sizes[1]), keys = call.candidates.horizon.keys;
  const int tile_queries = std::min(shape.warpgroups * shape.group_queries(), queries);
  const int tiles_per_batch = ceil_div(queries, tile_queries);
  const i64 tiles = q.sizes[0] * tiles_per_batch;
  if (tiles > std::numeric_limits<int>::max()) {
    throw ValueError(
        concat("this call has ", tiles, " tiles of queries but must have fewer than 2^31"));
  }
  const i64 stride = round_up<i64>(std::max(keys, 1), IndexerShape::kStageKeys),
            tile_scores = tile_queries * stride;
  const i64 most_tiles = std::max<i64>(1, kScratchBytes / (tile_scores * i64{sizeof(float)}));
  const i64 chunk = ceil_div(tiles, ceil_div(tiles, most_tiles));
  const int workers = queue.target.multiprocessors * shape.blocks_per_sm();

  IndexerParams params{};
  params.scores = {queue.allocate<float>(chunk * tile_scores),
                   stride,
                   queries,
                   tile_queries,
                   tiles_per_batch,
                   0,
                   0};
  params.candidates = call.candidates;
  params.pages = call.pages;
  params.weights = call.weights;
  params.scales = call.scales;
  params.heads = static_cast<int>(q.sizes[2]);
  params.piece_keys =
      std::gcd<int>(call.pages.table != nullptr ? static_cast<int>(call.pages.size) : 0,
                    IndexerShape::kStageKeys);
  params.segment_keys = segment_keys_for(chunk, keys, workers, config.splits);
  params.segments = ceil_div<u32>(keys, params.segment_keys);
  params.query_rows = rows_of(q), params.key_rows = rows_of(with_four_axes(call.k));
  if (!shape.warps.portable()) {
    params.query = tensor_map(in_two_bytes(q), shape.heads, shape.group_queries());
    if (keys > 0) params.key = tensor_map(in_two_bytes(with_four_axes(call.k)), params.piece_keys);
  }
  for (i64 first = 0; first < tiles; first += chunk) {
    params.scores.first_tile = static_cast<u32>(first);
    params.scores.tiles = static_cast<u32>(std::min(chunk, tiles - first));
    const i64 tasks = i64{params.scores.tiles} * params.segments;
    if (tasks > 0) {
      queue.stream.launch(module.kernel,
                          count_blocks(tasks, workers, tiles_per_block(config, shape.warps)),
                          &params);
    }
    launch_select(queue, {params.scores, call.candidates, call.pages, call.as_slots, call.topk,
                          call.chosen, call.alarm});
  }
}

}  // namespace foveate::cuda
