#include "src/cuda/problems.h"

#include "src/cuda/family.h"
#include "src/cuda/tensor_maps.h"

namespace foveate::cuda {
namespace {

const Family* family_of(const Target& target, const Attention& call) {
  const bool odd = call.has_e4m3_keys() && (call.head_size() | call.value_size()) % 2 != 0;
  constexpr int kMostTangentColumns = 256;  // More would fit the shared memory of few cards.
  const int columns = call.tangents == nullptr ? 0 : std::max(call.head_size(), call.value_size());
  if (columns > kMostTangentColumns) {
    throw NotImplementedError(concat("the head size is ", columns, " but must be at most ",
                                     kMostTangentColumns,
                                     " for a forward-mode derivative on a GPU"));
  }
  return &family_for(target, {call.query.dtype, call.page_size(), odd, columns});
}

// The family that runs the call's forward pass in 8 bits, or null. It reads only the copies, so the
// pages' size is no matter. Few queries are bound by memory, and copies would add to its traffic.
const Family* family_for_eight_bits(const Target& target, const Attention& call) {
  if (call.precision != Precision::kFp8 || call.tangents != nullptr || call.pools() ||
      call.shape.queries <= kWarpgroupRows || call.shape.keys == 0 ||
      std::max(call.head_size(), call.value_size()) > kMostNarrowedColumns) {
    return nullptr;
  }
  const Family& family = family_for(target, {call.query.dtype});
  return family.has_eight_bits ? &family : nullptr;
}

}  // namespace

ForwardProblem problem_of(const Target& target, const Attention& call) {
  if (const Family* family = family_for_eight_bits(target, call)) {
    return {call.problem(), target, family, tma_can_store(call.results.out), true};
  }
  return {call.problem(), target, family_of(target, call),
          tma_can_store(call.results.out) &&
              (call.tangents == nullptr || tma_can_store(call.tangents->out))};
}

BackwardProblem problem_of(const Target& target, const Attention& call, const Backward& backward) {
  return {backward.problem(call), target, family_of(target, call),
          tma_can_store(backward.d_query) && tma_can_store(backward.d_key) &&
              tma_can_store(backward.d_value),
          family_for_eight_bits(target, call) != nullptr};
}

GatherProblem problem_of(const Target& target, const Gather& call, GatherJob job, bool has_output) {
  return {.target = target,
          .family = &family_for(target, {.dtype = call.q.dtype, .gather = &call, .job = job}),
          .job = job,
          .dtype = call.q.dtype,
          .batches = call.q.sizes[0],
          .key_rows = call.key_rows(),
          .queries = static_cast<int>(call.q.sizes[1]),
          .groups = call.groups,
          .heads_per_group = call.heads_per_group(),
          .columns = call.columns(),
          .slots = call.slots(),
          .keys = call.selection.horizon.keys,
          .value_columns = call.value_columns,
          .format = call.format,
          .has_output = has_output,
          .deterministic = call.deterministic,
          .block_size = call.selected ? call.selected->sets.block_size : 0,
          .own_values = call.own_values,
          .source = call.source()};
}

IndexerProblem problem_of(const Target& target, const Indexing& call) {
  const auto size = [&](int axis) { return static_cast<int>(call.q.sizes[axis]); };
  return {.target = target,
          .family = &family_for(target, {call.q.dtype}),
          .dtype = call.q.dtype,
          .batches = call.q.sizes[0],
          .queries = size(1),
          .heads = call.heads(),
          .size = size(3),
          .keys = call.candidates.horizon.keys,
          .page_size = call.pages.table == nullptr ? 0 : static_cast<int>(call.pages.size),
          .groups = call.groups,
          .block_size = call.rule.block_size,
          .activation = call.activation,
          .grouped_keys = call.k.sizes[0] > 1,
          .scaled = call.scales.data != nullptr,
          .sums_blocks = call.pooling.sums};
}

}  // namespace foveate::cuda
