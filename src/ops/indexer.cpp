#include "foveate/indexer.h"

#include "src/ops/backends.h"
#include "src/ops/faults.h"
#include "src/ops/sparse_checks.h"

namespace foveate {
namespace {

constexpr int kMostIndexHeads = IndexerShape::kGroupHeads;

// With the first kRank sizes of `like`.
template <int kRank>
StridedFloats<kRank> floats_like(std::string_view name, const TensorView& tensor,
                                 const TensorView& like) {
  check_dtype(name, tensor.dtype, DType::kFloat32);
  check_device(name, tensor, like.device);
  const auto sizes = sizes_of(like).first(kRank);
  check_shape(std::ranges::equal(sizes_of(tensor), sizes), name, tensor, "must have shape ",
              Sizes{sizes});
  StridedFloats<kRank> floats{static_cast<const float*>(tensor.data), {}};
  std::copy_n(tensor.strides.begin(), kRank, floats.strides);
  return floats;
}

Pages pages_of(const IndexerArguments& arguments) {
  const TensorView &q = arguments.q, &k = arguments.k;
  Pages pages{nullptr, {}, static_cast<u32>(k.sizes[1]), static_cast<u32>(k.sizes[0])};
  if (!arguments.block_table) {
    check_shape(k.sizes[0] == q.sizes[0], "k", k, "must have q's batch size, ", q.sizes[0]);
    if (arguments.return_slots) {
      throw ValueError("return_slots is set, so block_table must be given");
    }
    return pages;
  }
  const TensorView& table = *arguments.block_table;
  check_dtype("block_table", table.dtype, DType::kInt32);
  check_axes("block_table", table, q.device, 2, "[batch, most pages]");
  check_shape(table.sizes[0] == q.sizes[0], "block_table", table, "must have q's batch size, ",
              q.sizes[0]);
  check_range("the number of slots in k", k.sizes[0] * k.sizes[1], 1, kLongest);
  return {static_cast<const int*>(table.data),
          {table.strides[0], table.strides[1]},
          pages.size,
          pages.count};
}

Indexing checked(const Context& context, const IndexerArguments& arguments, int* chosen) {
  const TensorView &q = arguments.q, &k = arguments.k;
  if (q.dtype != DType::kFloat8E4M3 && q.dtype != DType::kFloat16 && q.dtype != DType::kFloat32) {
    check_dtype("q", q.dtype, DType::kBFloat16,
                ", torch.float8_e4m3fn, torch.float16 or torch.float32");
  }
  check_dtype("k", k.dtype, q.dtype, ", like q");
  check_axes("q", q, context.device, 4, "[batch, queries, heads, size]");
  check_axes("k", k, context.device, 3,
             arguments.block_table ? "[pages, page size, size]" : "[batch, keys, size]");
  check_range("the number of heads in q", q.sizes[2], 1, kMostIndexHeads);
  check_range("the last size of q", q.sizes[3], 1, kLargestIndexSize);
  check_shape(k.sizes[2] == q.sizes[3], "k", k, "its last size must be q's, ", q.sizes[3]);
  check_rows("q", q);
  check_rows("k", k);
  check_range("topk", arguments.topk, 0, kLongest);
  const Pages pages = pages_of(arguments);
  const i64 keys = k.sizes[1] * (arguments.block_table ? arguments.block_table->sizes[1] : 1);
  return {q,
          k,
          floats_like<3>("weights", arguments.weights, q),
          arguments.k_scale ? floats_like<2>("k_scale", *arguments.k_scale, k) : StridedFloats<2>{},
          {per_query("k_start", arguments.k_start, q, 0),
           per_query("k_end", arguments.k_end, q, PerQuery::kFar),
           horizon_of(arguments.causality, q, keys)},
          pages,
          arguments.return_slots,
          static_cast<int>(arguments.topk),
          chosen};
}

}  // namespace

void indexer_topk(const Context& context, const IndexerArguments& arguments, int* chosen) {
  Indexing call = checked(context, arguments, chosen);
  if (is_empty(call.q) || call.topk == 0) return;
  Faults faults(context, Caller::kIndexer);
  call.alarm = faults.alarm();
  sparse_backend_for(context)->index(call);
  faults.raise();
}

void topk(const Context& context, const TensorView& scores, std::int64_t k, int* chosen) {
  check_dtype("scores", scores.dtype, DType::kFloat32);
  check_axes("scores", scores, context.device, 2, "[rows, length]");
  check_shape(scores.strides[1] == 1 || scores.sizes[1] <= 1 || is_empty(scores), "scores", scores,
              "its rows must be dense");
  check_range("k", k, 0, kLongest);
  if (scores.sizes[0] == 0 || k == 0) return;
  const int rows = static_cast<int>(scores.sizes[0]);
  const PerQuery far{PerQuery::kFar};
  sparse_backend_for(context)->select({{static_cast<float*>(scores.data), scores.strides[0], rows,
                                        1, rows, 0, static_cast<u32>(rows)},
                                       {{}, far, {far, static_cast<int>(scores.sizes[1])}},
                                       {},
                                       false,
                                       static_cast<int>(k),
                                       chosen});
}

}  // namespace foveate
