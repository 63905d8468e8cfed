#include "src/cuda/backward.h"

#include <iostream>

#include "src/cuda/configs.h"
#include "src/cuda/tensor_maps.h"
#include "src/cuda/walk.h"

namespace foveate::cuda {
namespace {

// What the launches of one backward pass share.
class Launcher {
 public:
  Launcher(const Queue& queue, const BackwardShape& first, const Attention& call,
           const Backward& backward)
      : queue_(queue),
        call_(call),
        backward_(backward),
        portable_(first.warps.portable()),
        queries_{ready(call.query), ready(backward.d_out)},
        keys_{ready(call.key), ready(call.value)},
        streams_(call.shape.batches * call.shape.heads),
        patches_(first.pass == Pass::kAll && !backward.partial_keys.adds
                     ? streams_ * ceil_div<i64>(call.shape.queries, kWarpRows) * first.slabs()
                     : 0),
        query_sums_(patches_ > 0 ? queue.allocate<float>(patches_ * kPatchEntries) : nullptr),
        terms_(allocate_terms()) {}

  void write_terms(const BackwardModule& sums) const {
    const RowTermsParams params{backward_.rows,
                                backward_.partial_keys,
                                rows_of(ready(call_.results.out)),
                                rows_of(queries_[1]),
                                terms_,
                                static_cast<int>(call_.shape.heads),
                                static_cast<int>(call_.shape.queries),
                                backward_.score_factor(),
                                query_sums_,
                                patches_ * kPatchEntries};
    queue_.stream.launch(sums.row_terms, streams_ * terms_.padded_queries / kVotingRows, &params);
    if (backward_.partial_keys.has_sums()) return;
    tune::Config config;
    config.splits = 1;
    if (portable_) {  // A block for each tile would take long to find that it has no work.
      constexpr i64 kWaves = 4;
      config.tiles = static_cast<int>(
          ceil_div(call_.rows(), kWaves * sums.shape.tile_rows() * workers_for(sums.shape)));
    }
    launch(sums, config, {});
  }

  void launch(const BackwardModule& module, const tune::Config& config,
              const SharedSums& captured) const {
    const BackwardShape& tile = module.shape;
    const Backward::Side& side = backward_.side(tile.by_key());
    const TensorView *rows = tile.by_key() ? keys_ : queries_,
                     *columns = tile.by_key() ? queries_ : keys_;
    const int workers = workers_for(tile);
    const auto [schedule, why_unsplit] = schedule_pass(
        call_, backward_, tile, workers, queue_.target.cache_bytes, {config.splits, config.group});
    if (why_unsplit != nullptr && !tile.sums_rows() && switched_on("FOVEATE_DEBUG")) {
      std::clog << "foveate: " << name_of(tile) << " runs unsplit: " << why_unsplit << '\n';
    }
    const i64 parts = count_parts(schedule);
    const i64 part_entries = parts * tile.tile_rows() * tile.gradient_columns();
    const ReadyWalk ready = ready_walk(
        queue_, {side.mask, side.shape, schedule, tile.order(), tile.tile_columns, tile.run_columns,
                 workers, tiles_per_block(config, tile.warps), call_.mask_bits, tile.by_key(),
                 tile.sums_rows() ? terms_.doubts : nullptr});
    const auto input_map = [&](const TensorView& tensor, int box_rows) {
      return portable_ ? TensorMap{} : tensor_map(tensor, box_rows);
    };
    const auto output_map = [&](const TensorView& tensor) {
      return tile.stages_output() ? tensor_map(tensor, kWarpRows) : TensorMap{};
    };
    const BackwardParams params{input_map(rows[0], tile.order().run_rows()),
                                input_map(rows[1], tile.order().run_rows()),
                                input_map(columns[0], tile.run_columns),
                                input_map(columns[1], tile.run_columns),
                                output_map(tile.by_key() ? backward_.d_key : backward_.d_query),
                                output_map(backward_.d_value),
                                {rows_of(rows[0]), rows_of(rows[1])},
                                {rows_of(columns[0]), rows_of(columns[1])},
                                ready.walk,
                                terms_,
                                static_cast<int>(call_.shape.heads),
                                rows_of(backward_.d_query),
                                rows_of(backward_.d_key),
                                rows_of(backward_.d_value),
                                query_sums_,
                                parts > 0 ? queue_.allocate<float>(part_entries) : nullptr,
                                captured,
                                side.score.factor,
                                call_.kept_scale,
                                backward_.rows,
                                backward_.partial_keys};
    queue_.stream.launch(module.kernel, ready.blocks, &params, side.mask.words.data(),
                         side.score.words.data(),
                         (side.dropout ? *side.dropout : side.mask).words.data());
    if (parts > 0) queue_.stream.launch(module.merge, parts, &params);
    if (tile.pass == Pass::kAll && patches_ > 0) {
      queue_.stream.launch(module.finish_query,
                           ceil_div<i64>(patches_, module.finish_query.threads / 32), &params);
    }
  }

 private:
  TensorView ready(const TensorView& tensor) const {
    return addressable(queue_, tensor, portable_);
  }

  int workers_for(const BackwardShape& tile) const {
    return queue_.target.multiprocessors * tile.blocks_per_sm();
  }

  // In one piece, since each allocation takes the host's time.
  RowTermsTable allocate_terms() const {
    const i64 padded = round_up<i64>(call_.shape.queries, kVotingRows) + kPaddingRows,
              rows = streams_ * padded;
    auto* table = queue_.allocate<float>(3 * rows + 1 + ceil_div<i64>(rows / kVotingRows, 4));
    auto* doubts = reinterpret_cast<u32*>(table + 3 * rows);
    queue_.stream.zero(doubts, sizeof *doubts);
    return {table,  table + rows, table + 2 * rows, reinterpret_cast<u8*>(doubts + 1),
            doubts, padded};
  }

  const Queue& queue_;
  const Attention& call_;
  const Backward& backward_;
  bool portable_;
  TensorView queries_[2], keys_[2];
  i64 streams_, patches_;
  float* query_sums_;
  RowTermsTable terms_;
};

}  // namespace

void launch_backward(const Queue& queue, const BackwardModules& modules, const tune::Config& config,
                     const Attention& call, const Backward& backward) {
  const Launcher launcher(queue, modules.passes.front()->shape, call, backward);
  if (backward.partial_keys.adds) return launcher.write_terms(*modules.sums);
  const SharedSums captured =
      queue.begin_sums(backward.d_captured, backward.captured_count, backward.deterministic);
  launcher.write_terms(*modules.sums);
  for (const auto& module : modules.passes) launcher.launch(*module, config, captured);
  queue.finish_sums(captured);
}

}  // namespace foveate::cuda
