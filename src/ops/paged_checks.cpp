#include "src/ops/paged_checks.h"

#include <vector>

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

// An int32 tensor of one or two axes, on the host.
class HostCopy {
 public:
  HostCopy(Backend& backend, const TensorView& tensor)
      : strides_(tensor.strides), data_(static_cast<const int*>(tensor.data)) {
    if (tensor.device == kCpu || is_empty(tensor)) return;
    i64 last = 0;
    for (int axis = 0; axis < tensor.rank; ++axis) {
      last += (tensor.sizes[axis] - 1) * strides_[axis];
    }
    copy_.resize(last + 1);
    backend.read(copy_.data(), data_, copy_.size() * sizeof(int));
    data_ = copy_.data();
  }

  i64 at(i64 row, i64 column = 0) const { return data_[row * strides_[0] + column * strides_[1]]; }

 private:
  std::array<i64, kMaxRank> strides_;
  const int* data_;
  std::vector<int> copy_;
};

// The name is made only for the error.
template <class... Parts>
void check_entry(i64 value, i64 least, i64 most, const Parts&... name) {
  if (value < least || value > most) check_range(concat(name...), value, least, most);
}

}  // namespace

Requests check_paged(const Context& context, const PagedArguments& arguments) {
  const TensorView &query = arguments.query, &keys = arguments.key_cache,
                   &values = arguments.value_cache, &table = arguments.block_table;
  const auto& starts = arguments.cu_seqlens_q;
  const int device = context.device, last = starts ? 2 : 3;
  check_float("query", query.dtype);
  check_axes("query", query, device, last + 1,
             starts ? "[tokens, heads, head size], since cu_seqlens_q is given"
                    : "[batch, heads, length, head size]");
  for (const auto& [name, cache] : {std::pair{"key_cache", &keys}, {"value_cache", &values}}) {
    check_dtype(name, cache->dtype, query.dtype, ", like query");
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

  check_integers("block_table", table, device, 2, "[batch, most pages]");
  check_integers("seq_lens", arguments.seq_lens, device, 1, "[batch]");
  const i64 count = starts ? table.sizes[0] : query.sizes[0], rows = query.sizes[starts ? 0 : 2];
  check_shape(table.sizes[0] == count, "block_table", table, "must have query's batch size, ",
              count);
  check_shape(arguments.seq_lens.sizes[0] == count, "seq_lens", arguments.seq_lens,
              "must have shape [", count, "]");
  const i64 capacity = keys.sizes[0] == 0 ? 0 : table.sizes[1] * keys.sizes[1];
  check_range("the number of keys that block_table can name", capacity, 0, kLongest);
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
          static_cast<int>(capacity),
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
              "out", out, "must have shape ", shape_of(wanted), ", with the last axis dense");
}

void check_paged_values(Backend& backend, const PagedArguments& arguments,
                        const Requests& requests) {
  const HostCopy lengths(backend, arguments.seq_lens), table(backend, arguments.block_table);
  const i64 pages = arguments.key_cache.sizes[0], page_size = arguments.key_cache.sizes[1];
  for (int request = 0; request < requests.count; ++request) {
    check_entry(lengths.at(request), 0, requests.capacity, "seq_lens[", request, "]");
    for (i64 page = 0; page < ceil_div(lengths.at(request), page_size); ++page) {
      check_entry(table.at(request, page), 0, pages - 1, "block_table[", request, ", ", page, "]");
    }
  }
  if (!arguments.cu_seqlens_q) return;
  const HostCopy starts(backend, *arguments.cu_seqlens_q);
  check_entry(starts.at(0), 0, 0, "cu_seqlens_q[0]");
  for (int request = 0; request < requests.count; ++request) {
    const i64 first = starts.at(request), end = starts.at(request + 1);
    check_entry(end, first, requests.rows, "cu_seqlens_q[", request + 1, "]");
    check_entry(end - first, 0, requests.most_queries, "the number of queries of request ", request,
                ", which max_query_len bounds,");
  }
}

}  // namespace foveate
