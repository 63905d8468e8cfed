#include "src/ops/bound_call.h"

#include <cmath>

#include "src/expr/dropout.h"
#include "src/expr/plain.h"
#include "src/ops/backends.h"
#include "src/ops/bias.h"
#include "src/ops/ends.h"
#include "src/ops/index_faults.h"
#include "src/ops/mask_sample.h"
#include "src/ops/tensor_checks.h"

namespace foveate {
namespace {

TensorView with_batches(TensorView tensor, i64 batches) {
  if (tensor.sizes[0] != batches) tensor.sizes[0] = batches, tensor.strides[0] = 0;
  return tensor;
}

Function transposed(Function function) {
  constexpr auto kQuery = static_cast<i64>(Op::kQuery), kKey = static_cast<i64>(Op::kKey);
  for (Instruction& instruction : function.code) {
    if (instruction.op == kQuery || instruction.op == kKey) {
      instruction.op = kQuery + kKey - instruction.op;
    }
  }
  return function;
}

Grain grain_of(const AttentionArguments& arguments, const Attention& call) {
  // Past this many pairs, fine tiles would take more than 32 MiB to plan.
  constexpr double kMostPairs = 0x1p37;
  const auto mask =
      arguments.block_mask
          ? analyse(arguments.mask_mod ? *arguments.mask_mod : keep_all(), Role::kMask)
          : call.mask.analysis;
  const Tiling pairs = shared_tiling(call.mask, call.shape, {1, 0}, 1);
  const bool too_large = static_cast<double>(pairs.rows()) * pairs.keys > kMostPairs;
  Grain own = mask->grain;
  if (((own.key_line > 0 || own.two_ends) && too_large) ||
      call.shape.keys / kFewestLines < own.key_line) {
    own = {};
  }
  if (!arguments.block_mask || own.queries > 0) return own;
  // Lists of large blocks mostly just repeat what their function says.
  const Grain listed{arguments.block_mask->block_queries, arguments.block_mask->block_keys};
  const bool lists_alone = (mask->typed.graph[mask->result].dependence & kOnQuery) == 0;
  return lists_alone || std::min(listed.queries, listed.keys) <= kWarpgroupRows ? listed : own;
}

}  // namespace

BoundCall::BoundCall(const Context& context, const AttentionArguments& arguments,
                     const AttentionResults& results, MaskShape shape, const Segments* segments)
    : context_(context),
      scale_(static_cast<float>(arguments.scale.value_or(1 / std::sqrt(arguments.query.sizes[3])))),
      mask_(&keep_all()),
      score_(&plain_score()) {
  // Without keys there is no pair to evaluate, and what the functions read may be empty too.
  if (shape.keys > 0) choose_functions(arguments, shape);
  call_ = {arguments.query,
           with_batches(arguments.key, shape.batches),
           with_batches(arguments.value, shape.batches),
           results,
           sinks_of(arguments.sinks),
           shape,
           bind(*mask_, Role::kMask, shape),
           bind(*score_, Role::kScore, shape, scale_),
           {},
           arguments.config};
  call_.precision = arguments.precision;
  if (segments == nullptr) {
    call_.grain = grain_of(arguments, call_);
    call_.bias = bias_of(*score_, *call_.score.program, shape);
    call_.ends = ends_of(*mask_);
    if (!arguments.block_mask) call_.mask.snapshot = arguments.mask_snapshot;
  } else {
    call_.key = arguments.key, call_.value = arguments.value;
    call_.varlen = segments->varlen, call_.paged_keys = segments->paged_keys;
    call_.batch_invariant = segments->batch_invariant;
    call_.start_beside = segments->start_beside;
    real_pairs_ = &segments->real_pairs;
  }
  call_.sample_mask = [this, &arguments] {
    if (!table_ || !arguments.mask_mod) return sample_of(call_.mask, call_.shape);
    // Lists mostly follow their function, unless that keeps everything.
    const BoundFunction own = bind(*arguments.mask_mod, Role::kMask, call_.shape);
    return sample_of(own.always_true ? call_.mask : own, call_.shape);
  };
  if (const auto& bits = arguments.mask_bits) {
    call_.mask_bits = mask_bits_in(bits->data, bits->sizes[0], call_.mask, shape);
  }
  if (arguments.dropout) {
    const double kept = 1 - arguments.dropout->probability;
    dropout_ = dropout_mask(*arguments.dropout);
    call_.dropout = bind(dropout_, Role::kMask, shape);
    call_.kept_scale = kept == 0 ? 0 : static_cast<float>(1 / kept);
  }
  const FunctionInUse mask{*mask_, call_.mask};
  refuse_proven_faults(mask, Role::kMask, shape);
  refuse_proven_faults({*score_, call_.score}, Role::kScore, shape, &mask);
}

void BoundCall::add_tangents(const AttentionTangents& tangents) {
  const Role role = role_for_derivatives();
  const i64 batches = call_.shape.batches;
  call_.score = bind(*score_, role, call_.shape, scale_);
  tangents_ = std::make_unique<Tangents>(Tangents{
      tangents.query, with_batches(tangents.key, batches), with_batches(tangents.value, batches),
      tangents.out, tangents.lse, sinks_of(tangents.sinks), tangents.captured, call_.score.factor});
  call_.tangents = tangents_.get();
  if (role == Role::kDerived) call_.score.factor = 1;  // That was its slope's.
  call_.bias.reset();
}

void BoundCall::attend(Backend& backend) const {
  const auto prepared = backend.prepare(call_);
  tabulate(backend);
  if (!call_.mask.unsure.empty() || !call_.score.unsure.empty()) check_indices(backend);
  prepared->run();
}

void BoundCall::write_mask_bits(Backend& backend) const {
  if (!call_.mask_bits.given()) return;
  tabulate(backend);
  backend.write_bits(call_.mask, call_.mask_bits);
}

void BoundCall::differentiate(Backend& backend, const AttentionGradients& gradients,
                              i64 captured_count) const {
  const Backward backward = backward_of(gradients, captured_count);
  const auto prepared = backend.prepare(call_, backward);
  tabulate(backend);
  prepared->run();
}

Explanation BoundCall::describe(Backend& target) const { return target.prepare(call_)->describe(); }

Explanation BoundCall::explain(const std::string& arch, const AttentionGradients* gradients,
                               i64 captured_count) const {
  const auto own = backend_for(context_);
  const auto compiler = arch.empty() ? nullptr : backend_for(context_, arch);
  Backend &backend = *own, &target = compiler ? *compiler : backend;
  Explanation explanation =
      gradients == nullptr
          ? describe(target)
          : target.prepare(call_, backward_of(*gradients, captured_count))->describe();
  if (explanation.tile_queries == 0) return explanation;  // Nothing would run.
  const auto is_wide = [](const BoundFunction& bound) {
    return bound.program->offset_type == DType::kInt64;
  };
  explanation.wide_integers = is_wide(call_.mask) || is_wide(call_.score);
  const Tiling tiling =
      shared_tiling(call_.mask, call_.shape, {explanation.tile_queries, explanation.grid_line},
                    explanation.tile_keys);
  if (call_.masked()) {
    tabulate(backend);
    explanation.tiles = count_tiles(backend.classify(call_.mask, tiling), tiling, call_.shape);
  } else {
    explanation.tiles.full =
        call_.shape.batches * call_.shape.heads * tiling.query_tiles * tiling.key_tiles;
  }
  return explanation;
}

Role BoundCall::role_for_derivatives() const {
  return call_.score.is_plain_score() && score_->trainable.empty() ? Role::kScore : Role::kDerived;
}

Backward BoundCall::backward_of(const AttentionGradients& gradients, i64 captured_count) const {
  const Role role = role_for_derivatives();
  const MaskShape& shape = call_.shape;
  const MaskShape swapped{shape.batches, shape.heads, shape.keys, shape.queries};
  Backward::Side by_key{swapped,
                        bind(transposed(*mask_), Role::kMask, swapped),
                        bind(transposed(*score_), role, swapped, scale_),
                        {}};
  by_key.mask.snapshot = call_.mask.snapshot;
  if (call_.dropout) by_key.dropout = bind(transposed(dropout_), Role::kMask, swapped);
  return {{shape, call_.mask, bind(*score_, role, shape, scale_), call_.dropout},
          by_key,
          role == Role::kScore,
          gradients.out,
          gradients.query,
          gradients.key,
          gradients.value,
          {call_.results.lse, gradients.lse, gradients.sinks, call_.sinks},
          gradients.captured,
          captured_count,
          gradients.deterministic,
          {reinterpret_cast<RowSums*>(gradients.row_sums), gradients.only_row_sums}};
}

void BoundCall::choose_functions(const AttentionArguments& arguments, MaskShape shape) {
  if (arguments.score_mod) score_ = &*arguments.score_mod;
  if (arguments.mask_mod) mask_ = &*arguments.mask_mod;
  if (!arguments.block_mask) return;
  TabulateParams& table = table_.emplace(tabulation_of(*arguments.block_mask, shape));
  table.table = static_cast<u8*>(context_.allocate(table.tiling.rows() * table.tiling.key_tiles));
  joined_ = with_block_table(*mask_, table, context_.device);
  mask_ = &joined_;
}

void BoundCall::tabulate(Backend& backend) const {
  if (!table_) return;
  Faults faults(context_, Caller::kFlexAttention);
  TabulateParams params = *table_;
  params.alarm = faults.alarm();
  backend.tabulate(params);
  faults.raise();
}

void BoundCall::check_indices(Backend& backend) const {
  Faults faults(context_, call_.paged() ? Caller::kPagedAttention : Caller::kFlexAttention);
  const FunctionInUse mask{*mask_, call_.mask};
  if (real_pairs_ == nullptr) {
    search_for_faults(backend, faults, mask, Role::kMask, call_.shape);
  } else {
    const BoundFunction bound = bind(*real_pairs_, Role::kMask, call_.shape);
    const FunctionInUse real{*real_pairs_, bound};
    search_for_faults(backend, faults, mask, Role::kMask, call_.shape, &real);
  }
  search_for_faults(backend, faults, {*score_, call_.score}, Role::kScore, call_.shape, &mask);
  search_for_score_faults(backend, faults, context_, *score_, call_, scale_);
}

}  // namespace foveate
