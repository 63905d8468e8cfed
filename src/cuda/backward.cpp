#include "src/cuda/backward.h"

#include <algorithm>
#include <iostream>

#include "src/common/text.h"
#include "src/cuda/shapes.h"
#include "src/cuda/tensor_maps.h"

namespace foveate::cuda {
namespace {

// What the kernels of one backward pass share.
class Runner {
 public:
  Runner(const Queue& queue, const BackwardLaunch& launch, const Attention& call,
         const Backward& backward)
      : queue_(queue),
        launch_(launch),
        call_(call),
        backward_(backward),
        scratch_(queue.take(launch.scratch)),
        queries_{ready(call.query), ready(backward.d_out)},
        keys_{ready(call.key), ready(call.value)},
        bias_(call.bias && takes_bias_tiles() ? ready(*call.bias) : TensorView{}),
        terms_(launch.terms_layout.begin(queue, scratch_[launch.terms])) {}

  void run() const {
    if (backward_.partial_keys.adds) return write_terms();
    const SharedSums captured = queue_.begin_sums(backward_.d_captured, backward_.captured_count,
                                                  scratch_[launch_.exact_sums]);
    write_terms();
    for (const PassLaunch& pass : launch_.passes) {
      if (pass.why_unsplit != nullptr && switched_on("FOVEATE_DEBUG")) {
        std::clog << "foveate: " << name_of(pass.module->shape)
                  << " runs unsplit: " << pass.why_unsplit << '\n';
      }
      run_pass(pass, captured);
    }
    if (launch_.bias) run_pass(*launch_.bias, captured);
    queue_.finish_sums(captured);
  }

 private:
  TensorView ready(const TensorView& tensor) const {
    return addressable(queue_, tensor, *launch_.family);
  }

  bool takes_bias_tiles() const {
    const auto takes = [](const PassLaunch& pass) { return pass.module->shape.bias_bytes > 0; };
    return takes(launch_.sums) || (launch_.bias && takes(*launch_.bias)) ||
           std::ranges::any_of(launch_.passes, takes);
  }

  void write_terms() const {
    const bool clears = !launch_.passes.empty() && launch_.passes[0].module->shape.sums_queries();
    const RowTermsParams params{backward_.rows,
                                backward_.partial_keys,
                                rows_of(ready(call_.results.out)),
                                rows_of(queries_[1]),
                                terms_,
                                static_cast<int>(call_.shape.batches),
                                static_cast<int>(call_.shape.heads),
                                static_cast<int>(call_.shape.queries),
                                backward_.score_factor(),
                                scratch_[launch_.query_sums],
                                clears ? static_cast<i64>(launch_.query_sums.count) : 0,
                                0,
                                rows_of(keys_[0]),
                                static_cast<int>(call_.shape.keys),
                                call_.heads_per_key_head()};
    launch_row_terms(queue_, *launch_.sums.module, params);
    if (!backward_.partial_keys.has_sums()) run_pass(launch_.sums, {});
  }

  void run_pass(const PassLaunch& pass, const SharedSums& captured) const {
    const BackwardModule& module = *pass.module;
    const BackwardShape& tile = module.shape;
    const Backward::Side& side = backward_.side(tile.by_key());
    const auto &rows = tile.by_key() ? keys_ : queries_,
               &columns = tile.by_key() ? queries_ : keys_;
    const Walk walk =
        ready_walk(queue_, pass.walk, scratch_,
                   {side.mask, call_.mask_bits, tile.sums_rows() ? terms_.doubts : nullptr},
                   tile.by_key() ? call_.ends.transposed() : call_.ends);
    const auto& read = side.score.program->pair_read;
    const ReadyBias bias{bias_, read && read->along_keys};
    BackwardParams params{};
    launch_.family->backward.add_tensors(
        params, tile,
        {rows, columns, tile.by_key() ? backward_.d_key : backward_.d_query, backward_.d_value,
         bias});
    for (const int input : {0, 1}) {
      params.row_inputs[input] = rows_of(rows[input]);
      params.column_inputs[input] = rows_of(columns[input]);
    }
    params.walk = walk;
    params.terms = terms_;
    params.query_heads = static_cast<int>(call_.shape.heads);
    params.d_query = rows_of(backward_.d_query);
    params.query_sums = scratch_[launch_.query_sums];
    params.batons = scratch_[launch_.batons];
    params.parts = scratch_[pass.parts];
    params.captured = captured;
    params.factor = side.score.factor, params.kept_scale = call_.kept_scale;
    params.inputs = backward_.rows, params.partial_keys = backward_.partial_keys;
    if (tile.relays) {
      const i64 words = call_.shape.batches * call_.shape.heads * walk.plan.tiling.words_per_row();
      queue_.stream.launch(module.begin_relay, ceil_div<i64>(words, kHelperWarps), &params);
    }
    const int keys = tile.head_size / tile.launches(), values = tile.value_size / tile.launches();
    for (i64 half = 0; half < tile.launches(); ++half) {
      params.first_slab = static_cast<int>(half * keys / kSlabColumns);
      params.d_key = rows_of(columns_of(backward_.d_key, half * keys, keys));
      params.d_value = rows_of(columns_of(backward_.d_value, half * values, values));
      tile.stores_scores() ? run_rounds(pass, params) : run_tasks(pass, params);
    }
    if (tile.sums_queries()) {
      const auto patches =
          static_cast<i64>(launch_.query_sums.count) / kWarpRows / tile.head_size * tile.slabs();
      queue_.stream.launch(module.finish_query, ceil_div<i64>(patches, kHelperWarps), &params);
    }
  }

  void run_tasks(const PassLaunch& pass, const BackwardParams& params) const {
    const BackwardModule& module = *pass.module;
    const Backward::Side& side = backward_.side(module.shape.by_key());
    const Schedule& schedule = params.walk.schedule;
    queue_.stream.launch(module.kernel, std::min(pass.walk.blocks, schedule.tasks), &params,
                         side.mask.words.data(), side.score.words.data(),
                         (side.dropout ? *side.dropout : side.mask).words.data());
    if (const i64 parts = count_parts(schedule); parts > 0) {
      queue_.stream.launch(module.merge, parts, &params);
    }
  }

  void run_rounds(const PassLaunch& pass, BackwardParams params) const {
    FromScoresParams from{tensor_map(keys_[0], StoredScores::kKeys), params.walk,
                          launch_.stored_layout, params.d_query, params.factor};
    from.walk.tickets = queue_.tickets();
    from.stored.blocks = scratch_[launch_.stored_scores];
    for (i64 round = 0; round < count_rounds(pass.walk.schedule); ++round) {
      params.walk.schedule = in_round(pass.walk.schedule, round);
      from.walk.schedule = in_round(launch_.from_scores, round);
      from.stored.first_head = from.walk.schedule.round.before;
      params.stored_scores = from.stored;
      run_tasks(pass, params);
      queue_.stream.launch(pass.module->query_from_scores,
                           count_blocks(from.walk.schedule.tasks, queue_.target.multiprocessors, 0),
                           &from);
    }
  }

  const Queue& queue_;
  const BackwardLaunch& launch_;
  const Attention& call_;
  const Backward& backward_;
  Scratch scratch_;
  TensorView queries_[2], keys_[2];
  TensorView bias_;
  RowTermsTable terms_;
};

}  // namespace

void run(const Queue& queue, const BackwardLaunch& launch, const Attention& call,
         const Backward& backward) {
  Runner(queue, launch, call, backward).run();
}

}  // namespace foveate::cuda
