#include "src/cuda/backward.h"

#include <iostream>

#include "src/cuda/configs.h"
#include "src/cuda/tensor_maps.h"
#include "src/cuda/walk.h"

namespace foveate::cuda {

void launch_backward(const Queue& queue, const BackwardModules& modules, const tune::Config& config,
                     const Attention& call, const Backward& backward) {
  const MaskShape& shape = call.shape;
  const BackwardShape& first = modules.front()->shape;
  const bool portable = first.warps.portable();
  const auto ready_tensor = [&](const TensorView& tensor) {
    return addressable(queue, tensor, portable);
  };
  const TensorView queries[] = {ready_tensor(call.query), ready_tensor(backward.d_out)};
  const TensorView keys[] = {ready_tensor(call.key), ready_tensor(call.value)};
  const i64 streams = shape.batches * shape.heads,
            padded = round_up<i64>(shape.queries, 4) + kPaddingRows;
  auto* table = queue.allocate<float>(2 * streams * padded);
  const i64 patches = first.pass == Pass::kAll
                          ? streams * ceil_div<i64>(shape.queries, kWarpRows) * first.slabs()
                          : 0;
  float* query_sums = patches > 0 ? queue.allocate<float>(patches * kPatchEntries) : nullptr;
  const RowTermsParams terms{backward.rows,
                             rows_of(ready_tensor(call.results.out)),
                             rows_of(queries[1]),
                             {table, table + streams * padded, padded},
                             streams,
                             static_cast<int>(shape.heads),
                             static_cast<int>(shape.queries),
                             backward.plain_score ? kLog2E : 1,
                             query_sums,
                             patches * kPatchEntries};
  const SharedSums captured =
      queue.begin_sums(backward.d_captured, backward.captured_count, backward.deterministic);
  queue.stream.launch(modules.front()->row_terms,
                      ceil_div<i64>(streams * padded, kRowTermsThreads / kLanesPerRow), &terms);

  for (const auto& module : modules) {
    const BackwardShape& tile = module->shape;
    const Backward::Side& side = backward.side(tile.by_key());
    const TensorView *rows = tile.by_key() ? keys : queries,
                     *columns = tile.by_key() ? queries : keys;
    const int workers = queue.target.multiprocessors * tile.blocks_per_sm();
    const auto [schedule, why_unsplit] = schedule_pass(
        call, backward, tile, workers, queue.target.cache_bytes, {config.splits, config.group});
    if (why_unsplit != nullptr && switched_on("FOVEATE_DEBUG")) {
      std::clog << "foveate: " << name_of(tile) << " runs unsplit: " << why_unsplit << '\n';
    }
    const i64 parts = count_parts(schedule);
    const i64 part_entries = parts * tile.tile_rows() * tile.gradient_columns();
    const ReadyWalk ready = ready_walk(
        queue, {side.mask, side.shape, schedule, tile.order(), tile.tile_columns, tile.run_columns,
                workers, tiles_per_block(config, tile.warps), call.mask_bits, tile.by_key()});
    const auto input_map = [&](const TensorView& tensor, int box_rows) {
      return portable ? TensorMap{} : tensor_map(tensor, box_rows);
    };
    const auto output_map = [&](const TensorView& tensor) {
      return tile.stages_output() ? tensor_map(tensor, kWarpRows) : TensorMap{};
    };
    const BackwardParams params{input_map(rows[0], tile.order().run_rows()),
                                input_map(rows[1], tile.order().run_rows()),
                                input_map(columns[0], tile.run_columns),
                                input_map(columns[1], tile.run_columns),
                                output_map(tile.by_key() ? backward.d_key : backward.d_query),
                                output_map(backward.d_value),
                                {rows_of(rows[0]), rows_of(rows[1])},
                                {rows_of(columns[0]), rows_of(columns[1])},
                                ready.walk,
                                terms.terms,
                                terms.heads,
                                rows_of(backward.d_query),
                                rows_of(backward.d_key),
                                rows_of(backward.d_value),
                                query_sums,
                                parts > 0 ? queue.allocate<float>(part_entries) : nullptr,
                                captured,
                                side.score.factor,
                                call.kept_scale};
    queue.stream.launch(module->kernel, ready.blocks, &params, side.mask.words.data(),
                        side.score.words.data(),
                        (side.dropout ? *side.dropout : side.mask).words.data());
    if (parts > 0) queue.stream.launch(module->merge, parts, &params);
    if (patches > 0) {
      queue.stream.launch(module->finish_query,
                          ceil_div<i64>(patches, module->finish_query.threads / 32), &params);
    }
  }
  queue.finish_sums(captured);
}

}  // namespace foveate::cuda
