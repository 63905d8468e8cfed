#include "foveate/selected_attention.h"

#include "src/ops/backends.h"
#include "src/ops/checks.h"
#include "src/ops/sparse_checks.h"

namespace foveate {
namespace {

void check_vectors(std::string_view name, const TensorView& tensor) {
  check_shape(tensor.sizes[3] % 8 == 0, name, tensor, "its head size must be a multiple of 8");
  check_rows(name, tensor);
}

TensorView with_length(TensorView tensor, i64 length) {
  tensor.sizes[2] = length;
  return tensor;
}

void check_like(std::string_view name, const TensorView& tensor, const TensorView& like) {
  check_dtype(name, tensor.dtype, like.dtype, ", like query");
  check_axes(name, tensor, like.device, 4, "[batch, heads, length, head size]");
  check_shape(tensor.sizes == like.sizes, name, tensor, "must have shape ", Sizes{sizes_of(like)});
  check_rows(name, tensor);
}

void check_local(const SelectedArguments& arguments) {
  const auto &key = arguments.local_key, &value = arguments.local_value;
  if (value.has_value() != (key && arguments.value)) {
    throw ValueError("local must have a value exactly if it has a key and value is given");
  }
  if (!key) {
    if (arguments.tokens_per_key == 1 || arguments.window == 0) return;
    throw ValueError(concat("tokens_per_key is ", arguments.tokens_per_key,
                            " but must be 1 for a window without local keys: pass local"));
  }
  check_like("local's key", *key, with_length(arguments.key, key->sizes[2]));
  check_range("the number of local keys", key->sizes[2], 0, kMostSelectedKeys);
  if (value && arguments.value) {
    check_like("local's value", *value, with_length(*arguments.value, key->sizes[2]));
  }
}

UserLists lists_of(const TensorView& indices, const TensorView& query, i64 key_heads) {
  check_integer("indices", indices.dtype);
  check_device("indices", indices, query.device);
  const i64 batches = indices.sizes[0], groups = indices.sizes[1];
  check_shape(indices.rank == 4 && (batches == 1 || batches == query.sizes[0]) &&
                  (groups == 1 || groups == key_heads || groups == query.sizes[1]) &&
                  indices.sizes[2] == query.sizes[2],
              "indices", indices, "must have shape [1 or ", query.sizes[0], ", 1 or ", key_heads,
              " or ", query.sizes[1], ", ", query.sizes[2], ", count]");
  check_sizes("indices", indices);
  const auto& strides = indices.strides;
  return {indices.data,
          {batches == 1 ? 0 : strides[0], strides[1], strides[2], strides[3]},
          indices.dtype == DType::kInt64};
}

Sight sight_of(const SelectedArguments& arguments) {
  const TensorView& query = arguments.query;
  const i64 keys = arguments.key.sizes[2];
  const i64 local_keys = arguments.local_key ? arguments.local_key->sizes[2] : 0;
  const i64 aligned = (arguments.local_key ? local_keys : keys) - query.sizes[2];
  const TensorView by_query =
      dense_view(nullptr, query.dtype, query.device, {query.sizes[0], query.sizes[2]});
  return {per_query("q_offset", arguments.offsets, by_query, arguments.offset.value_or(aligned)),
          static_cast<int>(keys),
          static_cast<int>(local_keys),
          static_cast<int>(arguments.window),
          static_cast<int>(arguments.tokens_per_key),
          arguments.causal,
          arguments.local_key.has_value()};
}

// [B, H, L, columns], where a query's heads lie together.
TensorView heads_together(void* data, const TensorView& query, i64 columns) {
  TensorView view = dense_view(data, query.dtype, query.device,
                               {query.sizes[0], query.sizes[2], query.sizes[1], columns});
  std::swap(view.sizes[1], view.sizes[2]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

Selected checked_selected(const Context& context, const SelectedArguments& arguments,
                          const SelectedResults& results) {
  const TensorView &query = arguments.query, &key = arguments.key;
  const TensorView value = arguments.value.value_or(key);
  check_attention(context,
                  {query, key, value, {}, {}, {}, arguments.sinks, arguments.scale, true, {}});
  check_shape(value.sizes[0] == key.sizes[0], "value", value, "must have key's batch size");
  check_vectors("query", query);
  check_vectors("key", key);
  check_vectors("value", value);
  check_shape(query.sizes[0] * query.sizes[1] <= kLongest / std::max<i64>(query.sizes[2], 1),
              "query", query, "must have fewer than 2^31 rows");
  check_range("the number of keys", key.sizes[2], 0, kMostSelectedKeys);
  check_range("block_size", arguments.block_size, 1, kLongest);
  check_range("window", arguments.window, 0, kLongest);
  check_range("tokens_per_key", arguments.tokens_per_key, 1, kLongest);
  check_local(arguments);
  const TensorView local_key = arguments.local_key.value_or(with_length(key, 0));
  return {.query = query,
          .key = key,
          .value = value,
          .local_key = local_key,
          .local_value =
              arguments.local_value.value_or(arguments.value ? with_length(value, 0) : local_key),
          .keys_are_values = !arguments.value,
          .lists = lists_of(arguments.indices, query, key.sizes[1]),
          .groups = static_cast<int>(arguments.indices.sizes[1]),
          .count = static_cast<int>(arguments.indices.sizes[3]),
          .block_size = static_cast<int>(arguments.block_size),
          .sight = sight_of(arguments),
          .sinks = sinks_of(arguments.sinks),
          .scale = static_cast<float>(arguments.scale.value_or(1 / std::sqrt(query.sizes[3]))),
          .deterministic = arguments.deterministic,
          .out = heads_together(results.out, query, value.sizes[3]),
          .lse = results.lse};
}

SelectedBackward backward_of(const Selected& call, const SelectedGradients& gradients) {
  const auto dense = [](void* data, const TensorView& like) {
    return dense_view(data, like.dtype, like.device,
                      {like.sizes[0], like.sizes[1], like.sizes[2], like.sizes[3]});
  };
  return {gradients.out,
          heads_together(gradients.query, call.query, call.head_size()),
          dense(gradients.key, call.key),
          dense(gradients.value, call.value),
          dense(gradients.local_key, call.local_key),
          dense(gradients.local_value, call.local_value),
          {call.lse, gradients.lse, gradients.sinks, call.sinks}};
}

void check_room(std::string_view name, const TensorView& result) {
  if (result.data == nullptr && !is_empty(result)) throw ValueError(concat(name, " is null"));
  check_rows(name, result);
}

void check_results(const Selected& call) {
  check_room("out", call.out);
  if (call.lse == nullptr && call.rows() > 0) throw ValueError("lse is null");
}

}  // namespace

void selected_attention(const Context& context, const SelectedArguments& arguments,
                        const SelectedResults& results) {
  const Selected call = checked_selected(context, arguments, results);
  check_results(call);
  if (call.rows() > 0) sparse_backend_for(context)->attend(call);
}

void selected_attention_backward(const Context& context, const SelectedArguments& arguments,
                                 const SelectedResults& results,
                                 const SelectedGradients& gradients) {
  const Selected call = checked_selected(context, arguments, results);
  check_results(call);
  check_like("out's gradient", gradients.out, call.out);
  const SelectedBackward backward = backward_of(call, gradients);
  check_room("query's gradient", backward.d_query);
  check_room("key's gradient", backward.d_key);
  check_room("the local key's gradient", backward.d_local_key);
  if (!call.keys_are_values) {
    check_room("value's gradient", backward.d_value);
    check_room("the local value's gradient", backward.d_local_value);
  }
  sparse_backend_for(context)->differentiate(call, backward);
}

Explanation explain(const Context& context, const SelectedArguments& arguments,
                    const std::string& arch, bool backward) {
  const Selected call = checked_selected(context, arguments, {});
  if (call.rows() == 0) return {.backend = "none"};
  const SelectedBackward gradients = backward_of(call, {call.out, {}, {}, {}, {}});
  return sparse_backend_for(context, arch)->describe(call, backward ? &gradients : nullptr);
}

}  // namespace foveate
