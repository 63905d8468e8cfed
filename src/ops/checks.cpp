#include "src/ops/checks.h"

#include "kernels/params/results.h"
#include "src/ops/tensor_checks.h"

namespace foveate {
namespace {

void check_input(std::string_view name, const TensorView& tensor, const TensorView& query) {
  check_float(name, tensor.dtype);
  check_dtype(name, tensor.dtype, query.dtype, ", like query");
  check_device(name, tensor, query.device);
  check_shape(tensor.rank == 4, name, tensor,
              "must have 4 axes: [batch, heads, length, head size]");
  check_head_size(name, tensor);
  check_sizes(name, tensor);
}

bool has_dense_rows(const TensorView& tensor) {
  return tensor.strides[3] == 1 || tensor.sizes[3] == 1 || is_empty(tensor);
}

void check_derivative(std::string_view name, const TensorView& derivative, const TensorView& of,
                      bool written) {
  check_input(name, derivative, of);
  check_shape(derivative.sizes == of.sizes && (has_dense_rows(derivative) || !written), name,
              derivative, "must have shape ", Sizes{sizes_of(of)},
              written ? ", with the last axis dense" : "");
}

void check_heads(const AttentionArguments& arguments) {
  const i64 heads = arguments.query.sizes[1], key_heads = arguments.key.sizes[1];
  if (heads == key_heads) return;
  check_shape(arguments.enable_gqa, "key", arguments.key, "must have query's ", heads,
              " heads. For grouped heads, pass enable_gqa=True");
  check_shape(key_heads > 0 && heads % key_heads == 0, "query", arguments.query,
              "its heads must be divisible by key's ", key_heads);
}

void check_list(const char* counts_name, const char* indices_name, const BlockList& list,
                MaskShape shape, const BlockMask& blocks, int device) {
  const i64 rows = ceil_div(shape.queries, blocks.block_queries);
  const auto check = [&](const char* name, const TensorView& tensor, int rank) {
    check_integer(name, tensor.dtype);
    check_device(name, tensor, device);
    const auto broadcasts = [&](int axis, i64 size) {
      return tensor.sizes[axis] == 1 || tensor.sizes[axis] == size;
    };
    check_shape(tensor.rank == rank && broadcasts(0, shape.batches) && broadcasts(1, shape.heads) &&
                    tensor.sizes[2] >= rows,
                name, tensor, "must have shape [1 or ", shape.batches, ", 1 or ", shape.heads, ", ",
                rows, rank == 4 ? " or more, any]" : " or more]", " for this query");
  };
  check(counts_name, list.counts, 3);
  check(indices_name, list.indices, 4);
  check_shape(list.indices.sizes[0] == list.counts.sizes[0] &&
                  list.indices.sizes[1] == list.counts.sizes[1],
              indices_name, list.indices, "must have the batch and head sizes of ", counts_name);
}

}  // namespace

void check_mask_shape(MaskShape shape, const BlockMask& blocks) {
  check_range("B", shape.batches, 0, kLongest);
  check_range("H", shape.heads, 0, kLongest);
  check_range("Q_LEN", shape.queries, 0, kLongest);
  check_range("KV_LEN", shape.keys, 0, kLongest);
  check_range("BLOCK_SIZE", blocks.block_queries, 1, kLongest);
  check_range("BLOCK_SIZE", blocks.block_keys, 1, kLongest);
}

void check_function(const Context& context, const Function& function, Role role) {
  const auto operations = std::ranges::count_if(function.code, [](const Instruction& instruction) {
    return info_of(static_cast<Op>(instruction.op)).arity > 0;
  });
  if (operations > kMaxOperations) {
    throw ValueError(concat(name_of(role), " has ", operations,
                            " operations but must have at most ", kMaxOperations));
  }
  for (const TensorView& tensor : function.tensors) {
    if (tensor.device != context.device) {
      check_device(concat("a tensor that ", name_of(role), " reads"), tensor, context.device);
    }
  }
  analyse(function, role);
}

MaskShape check_attention(const Context& context, const AttentionArguments& arguments) {
  const TensorView &query = arguments.query, &key = arguments.key, &value = arguments.value;
  check_device("query", query, context.device);
  check_input("query", query, query);
  check_input("key", key, query);
  check_input("value", value, query);
  const MaskShape shape{query.sizes[0], query.sizes[1], query.sizes[2], key.sizes[2]};
  check_shape(key.sizes[3] == query.sizes[3], "key", key, "must have query's head size, ",
              query.sizes[3]);
  for (const auto& [name, tensor] : {std::pair{"key", &key}, {"value", &value}}) {
    check_shape(tensor->sizes[0] == 1 || tensor->sizes[0] == shape.batches, name, *tensor,
                "its batch size must be 1 or query's, ", shape.batches);
  }
  check_shape(value.sizes[1] == key.sizes[1] && value.sizes[2] == key.sizes[2], "value", value,
              "must have key's ", key.sizes[1], " heads and length ", key.sizes[2]);
  check_heads(arguments);

  check_scale("scale", arguments.scale);
  check_sinks(arguments.sinks, shape.heads, query.device);
  if (const auto& blocks = arguments.block_mask) {
    check_mask_shape(shape, *blocks);
    check_list("block_mask.kv_num_blocks", "block_mask.kv_indices", blocks->partial, shape, *blocks,
               query.device);
    if (blocks->full) {
      check_list("block_mask.full_kv_num_blocks", "block_mask.full_kv_indices", *blocks->full,
                 shape, *blocks, query.device);
    }
  }
  if (const auto& dropout = arguments.dropout) {
    if (!(dropout->probability >= 0 && dropout->probability <= 1)) {
      throw ValueError(concat("dropout_p is ", dropout->probability, " but must be from 0 to 1"));
    }
    check_device("the seed", dropout->seed, query.device);
    check_shape(dropout->seed.dtype == DType::kInt32 && dropout->seed.rank == 1 &&
                    dropout->seed.sizes[0] == 2,
                "the seed", dropout->seed, "must be two torch.int32");
  }
  if (const auto& bits = arguments.mask_bits) {
    check_dtype("mask_bits", bits->dtype, DType::kUInt8);
    check_device("mask_bits", *bits, query.device);
    check_shape(bits->rank == 1 && bits->strides[0] == 1 &&
                    reinterpret_cast<u64>(bits->data) % sizeof(u64) == 0,
                "mask_bits", *bits, "must have one dense axis, and be aligned to 8 bytes");
  }
  if (arguments.mask_mod) check_function(context, *arguments.mask_mod, Role::kMask);
  if (arguments.score_mod) check_function(context, *arguments.score_mod, Role::kScore);
  return shape;
}

void check_results(const AttentionArguments& arguments, const AttentionResults& results) {
  const TensorView &out = results.out, &query = arguments.query;
  check_input("out", out, query);
  check_shape(std::equal(out.sizes.begin(), out.sizes.begin() + 3, query.sizes.begin()) &&
                  out.sizes[3] == arguments.value.sizes[3] && has_dense_rows(out),
              "out", out,
              "must have query's first three sizes, then value's head size with stride 1");
  if (results.block_maxima == nullptr) return;
  check_range("block_size", results.pooled_block, kPooledRows, kLongest);
  if (results.pooled_block % kPooledRows != 0) {
    throw ValueError(
        concat("block_size is ", results.pooled_block, " but must be a multiple of ", kPooledRows));
  }
}

void check_gradients(const AttentionArguments& arguments, const AttentionResults& results,
                     const AttentionGradients& gradients) {
  check_derivative("out's gradient", gradients.out, results.out, false);
  check_derivative("query's gradient", gradients.query, arguments.query, true);
  check_derivative("key's gradient", gradients.key, arguments.key, true);
  check_derivative("value's gradient", gradients.value, arguments.value, true);
  check_shape(arguments.key.sizes[0] == arguments.value.sizes[0], "value", arguments.value,
              "must have key's batch size");
  if (is_empty(arguments.query) || is_empty(arguments.key)) {
    throw ValueError("query and key must not be empty: their gradients would be zeros");
  }
  if (results.lse == nullptr || (gradients.captured == nullptr && count_trainable(arguments) > 0)) {
    throw ValueError(
        "the backward pass needs lse, and room for the gradients of trainable tensors");
  }
}

void check_tangents(const AttentionArguments& arguments, const AttentionResults& results,
                    const AttentionTangents& tangents) {
  check_derivative("query's tangent", tangents.query, arguments.query, false);
  check_derivative("key's tangent", tangents.key, arguments.key, false);
  check_derivative("value's tangent", tangents.value, arguments.value, false);
  check_derivative("out's tangent", tangents.out, results.out, true);
  check_sinks(tangents.sinks, arguments.query.sizes[1], arguments.query.device);
  if (tangents.sinks && !arguments.sinks) throw ValueError("a tangent of sinks needs sinks");
  if (results.block_maxima != nullptr) {
    throw NotImplementedError("block_maxima have no forward-mode derivative");
  }
  if (!arguments.score_mod) return;
  for (const int slot : arguments.score_mod->trainable) {
    if (tangents.captured == nullptr || is_empty(arguments.score_mod->tensors.at(slot))) {
      throw ValueError("each trainable tensor must have entries, and a tangent in `captured`");
    }
  }
}

i64 count_trainable(const AttentionArguments& arguments) {
  if (!arguments.score_mod) return 0;
  i64 count = 0;
  for (const int slot : arguments.score_mod->trainable) {
    i64 entries = 1;
    for (const i64 size : sizes_of(arguments.score_mod->tensors.at(slot))) entries *= size;
    count += entries;
  }
  return count;
}

}  // namespace foveate
