#include "src/plan/selected.h"

#include <utility>

#include "src/common/dtype.h"
#include "src/plan/sparse_backend.h"

namespace foveate {
namespace {

KeyRows rows_in_bytes(const TensorView& tensor) {
  const auto bytes = [&](int axis) {
    return tensor.sizes[axis] == 1 ? 0 : tensor.strides[axis] * size_of(tensor.dtype);
  };
  return {static_cast<const u8*>(tensor.data), bytes(0), bytes(2), bytes(1), 0, 1};
}

}  // namespace

TensorView with_queries_first(TensorView tensor) {
  std::swap(tensor.sizes[1], tensor.sizes[2]);
  std::swap(tensor.strides[1], tensor.strides[2]);
  return tensor;
}

Gather gather_of(const Selected& call, const BlockSets& sets) {
  const int groups = std::max({call.groups, call.key_heads(), 1});
  const SelectedKeys keys{sets,
                          call.sight,
                          {rows_in_bytes(call.key), rows_in_bytes(call.local_key)},
                          {rows_in_bytes(call.value), rows_in_bytes(call.local_value)},
                          static_cast<int>(call.key.sizes[0]),
                          call.key_heads(),
                          groups / std::max(call.groups, 1),
                          groups / std::max(call.key_heads(), 1)};
  Selection extent{};
  extent.slots = keys.most_slots(), extent.horizon.keys = call.sight.keys + call.sight.local_keys;
  return {.q = with_queries_first(call.query),
          .keys = {},
          .format = RowFormat::kPlain,
          .value_columns = call.value_size(),
          .key_batches = keys.key_batches,
          .groups = groups,
          .selection = extent,
          .sinks = call.sinks,
          .scale = call.scale,
          .deterministic = call.deterministic,
          .selected = keys,
          .own_values = !call.keys_are_values};
}

GatherGradients gather_gradients_of(const Selected& call, const SelectedBackward& backward) {
  const i64 rows = call.key.sizes[0] * call.key_heads() * call.sight.keys;
  return {.d_query = backward.d_query.data,
          .d_keys = {backward.d_key.data, backward.d_local_key.data, rows},
          .out = with_queries_first(call.out),
          .d_out = with_queries_first(backward.d_out),
          .rows = backward.rows,
          .d_values = {backward.d_value.data, backward.d_local_value.data, rows}};
}

}  // namespace foveate
