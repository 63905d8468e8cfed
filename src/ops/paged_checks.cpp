#include "src/ops/paged_checks.h"

#include "src/ops/cache_scales.h"
#include "src/ops/checks.h"
#include "src/ops/tensor_checks.h"

namespace foveate {
namespace {

void check_integers(std::string_view name, const TensorView& tensor, int device, int rank,
                    std::string_view axes) {
  check_dtype(name, tensor.dtype, DType::kInt32);
  check_axes(name, tensor, device, rank, axes);
  check_shape(tensor.strides[0] >= 0 && tensor.strides[rank - 1] >= 0, name, tensor,
              "must have no negative stride");
}

}  // namespace

int check_table(const TensorView& block_table, const TensorView& seq_lens, const TensorView& cache,
                i64 count) {
  check_integers("block_table", block_table, cache.device, 2, "[batch, most pages]");
  check_integers("seq_lens", seq_lens, cache.device, 1, "[batch]");
  check_shape(block_table.sizes[0] == count, "block_table", block_table,
              "must have query's batch size, ", count);
  check_shape(seq_lens.sizes[0] == count, "seq_lens", seq_lens, "must have shape [", count, "]");
  const i64 capacity = cache.sizes[0] == 0 ? 0 : block_table.sizes[1] * cache.sizes[1];
  check_range("the number of keys that block_table can name", capacity, 0, kLongest);
  return static_cast<int>(capacity);
}

Pages pages_of(const TensorView& block_table, const TensorView& cache) {
  return {static_cast<const int*>(block_table.data),
          {block_table.strides[0], block_table.strides[1]},
          static_cast<u32>(cache.sizes[1]),
          static_cast<u32>(cache.sizes[0])};
}

Requests check_paged(const Context& context, const PagedArguments& arguments) {
  const TensorView &query = arguments.query, &keys = arguments.key_cache,
                   &values = arguments.value_cache, &table = arguments.block_table;
  const auto& starts = arguments.cu_seqlens_q;
  const int device = context.device, last = starts ? 2 : 3;
  check_float("query", query.dtype);
  check_axes("query", query, device, last + 1,
             starts ? "[tokens, heads, head size], since cu_seqlens_q is given"
                    : "[batch, heads, length, head size]");
  check_cache_dtypes(keys, values, query.dtype, "query");
  for (const auto& [name, cache] : {std::pair{"key_cache", &keys}, {"value_cache", &values}}) {
    check_axes(name, *cache, device, 4, "[pages, page size, heads, head size]");
    check_head_size(name, *cache);
  }
  check_shape(keys.sizes[3] == query.sizes[last], "key_cache", keys,
              "must have query's head size, ", query.sizes[last]);
  check_shape(std::ranges::equal(sizes_of(keys).first(3), sizes_of(values).first(3)), "value_cache",
              values, "must have key_cache's pages, page size and heads");
  check_shape(keys.sizes[1] > 0, "key_cache", keys, "its page size must be at least 1");
  check_shape(keys.sizes[2] > 0 && query.sizes[1] % keys.sizes[2] == 0, "query", query,
              "its heads must be divisible by key_cache's ", keys.sizes[2]);

  const i64 count = starts ? table.sizes[0] : query.sizes[0], rows = query.sizes[starts ? 0 : 2];
  const int capacity = check_table(table, arguments.seq_lens, keys, count);
  if (starts) {
    check_integers("cu_seqlens_q", *starts, device, 1, "[batch + 1]");
    check_shape(starts->sizes[0] == count + 1, "cu_seqlens_q", *starts, "must have shape [",
                count + 1, "]");
  }
  const i64 longest = arguments.max_query_len.value_or(rows);
  check_range("max_query_len", longest, starts ? 0 : rows, kLongest);

  check_scale("scale", arguments.scale);
  check_sinks(arguments.sinks, query.sizes[1], device);
  if (arguments.mask_mod) check_function(context, *arguments.mask_mod, Role::kMask);
  if (arguments.score_mod) check_function(context, *arguments.score_mod, Role::kScore);
  return {static_cast<const int*>(arguments.seq_lens.data),
          starts ? static_cast<const int*>(starts->data) : nullptr,
          arguments.seq_lens.strides[0],
          starts ? starts->strides[0] : 0,
          static_cast<int>(count),
          static_cast<int>(rows),
          capacity,
          static_cast<int>(std::min(longest, rows))};
}

void check_paged_output(const PagedArguments& arguments, const TensorView& out) {
  TensorView wanted = arguments.query;
  const int last = wanted.rank - 1;
  wanted.sizes[last] = arguments.value_cache.sizes[3];
  check_dtype("out", out.dtype, wanted.dtype, ", like query");
  check_device("out", out, wanted.device);
  check_shape(std::ranges::equal(sizes_of(out), sizes_of(wanted)) &&
                  (out.strides[last] == 1 || out.sizes[last] == 1 || is_empty(out)),
              "out", out, "must have shape ", Sizes{sizes_of(wanted)},
              ", with the last axis dense");
}

}  // namespace foveate
