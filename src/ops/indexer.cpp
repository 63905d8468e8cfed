#include "foveate/indexer.h"

#include "src/ops/backends.h"
#include "src/ops/faults.h"
#include "src/ops/sparse_checks.h"

namespace foveate {
namespace {

constexpr int kMostIndexHeads = IndexerShape::kGroupHeads;

// With all sizes of `like` but the last.
StridedFloats<3> floats_like(std::string_view name, const std::optional<TensorView>& tensor,
                             const TensorView& like) {
  if (!tensor) return {};
  check_dtype(name, tensor->dtype, DType::kFloat32);
  check_device(name, *tensor, like.device);
  const auto sizes = sizes_of(like).first(like.rank - 1);
  check_shape(std::ranges::equal(sizes_of(*tensor), sizes), name, *tensor, "must have shape ",
              Sizes{sizes});
  StridedFloats<3> floats{static_cast<const float*>(tensor->data), {}};
  std::copy_n(tensor->strides.begin(), tensor->rank, floats.strides);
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

// As [1 or groups, pages, rows, size].
TensorView keys_of(const IndexerArguments& arguments) {
  const TensorView &q = arguments.q, &k = arguments.k;
  const bool grouped = k.rank == 4;
  check_dtype("k", k.dtype, q.dtype, ", like q");
  check_axes("k", k, q.device, grouped ? 4 : 3,
             arguments.block_table ? "[pages, page size, size]" : "[batch, keys, size]");
  check_shape(k.sizes[k.rank - 1] == q.sizes[3], "k", k, "its last size must be q's, ", q.sizes[3]);
  check_shape(!grouped || k.sizes[2] == 1 || k.sizes[2] == arguments.groups, "k", k,
              "must have 1 head or one for each of the ", arguments.groups, " groups");
  check_rows("k", k);
  TensorView keys = k;
  keys.rank = 4;
  keys.sizes = {grouped ? k.sizes[2] : 1, k.sizes[0], k.sizes[1], q.sizes[3]};
  keys.strides = {grouped ? k.strides[2] : 0, k.strides[0], k.strides[1], 1};
  return keys;
}

ListRule rule_of(const IndexerArguments& arguments) {
  check_range("topk", arguments.topk, 0, kLongest - (arguments.tail ? 1 : 0));
  check_range("block_size", arguments.block_size, 1, kLongest);
  check_range("init_blocks", arguments.init_blocks, 0, arguments.topk);
  check_range("local_blocks", arguments.local_blocks, 0, arguments.topk - arguments.init_blocks);
  if (arguments.tail && (arguments.local_blocks > 0 || !arguments.causality.causal)) {
    throw ValueError("tail is set, so causal must be set and local_blocks must be 0");
  }
  const bool forces_own = arguments.tail || arguments.local_blocks > 0;
  if (arguments.return_slots &&
      (arguments.block_size > 1 || (forces_own && arguments.tokens_per_key > 1))) {
    throw ValueError(
        "return_slots is set, so block_size must be 1, and no incomplete key may be forced by tail "
        "or local_blocks");
  }
  return {static_cast<int>(arguments.topk), static_cast<int>(arguments.block_size),
          static_cast<int>(arguments.init_blocks), static_cast<int>(arguments.local_blocks),
          arguments.tail};
}

StridedFloats<3> per_head_of(const IndexerArguments& arguments) {
  if (arguments.activation != IndexActivation::kSoftmax) {
    if (arguments.lse || arguments.scale) {
      throw ValueError(
          concat(arguments.lse ? "lse" : "scale", " is given, so activation must be \"softmax\""));
    }
    return floats_like("weights", arguments.weights, arguments.q);
  }
  if (!arguments.lse || arguments.weights || arguments.k_scale) {
    throw ValueError(
        "activation is \"softmax\", so lse must be given, and weights and k_scale must not");
  }
  check_scale("scale", arguments.scale);
  return floats_like("lse", arguments.lse, arguments.q);
}

Candidates candidates_of(const IndexerArguments& arguments) {
  const TensorView& q = arguments.q;
  const i64 keys =
      arguments.k.sizes[1] * (arguments.block_table ? arguments.block_table->sizes[1] : 1);
  const Horizon horizon = horizon_of(arguments.causality, q, keys);
  check_range("tokens_per_key", arguments.tokens_per_key, 1,
              std::max<i64>(kLongest / (keys + 1), 1));
  return {per_query("k_start", arguments.k_start, q, 0),
          per_query("k_end", arguments.k_end, q, PerQuery::kFar), horizon,
          static_cast<int>(arguments.tokens_per_key)};
}

Indexing checked(const Context& context, const IndexerArguments& arguments, int* chosen) {
  const TensorView& q = arguments.q;
  if (q.dtype != DType::kFloat8E4M3 && q.dtype != DType::kFloat16 && q.dtype != DType::kFloat32) {
    check_dtype("q", q.dtype, DType::kBFloat16,
                ", torch.float8_e4m3fn, torch.float16 or torch.float32");
  }
  check_axes("q", q, context.device, 4, "[batch, queries, heads, size]");
  check_range("groups", arguments.groups, 1, kLongest);
  check_shape(q.sizes[2] % arguments.groups == 0, "q", q, "its heads must be divisible by groups, ",
              arguments.groups);
  check_range("the number of heads in q", q.sizes[2], 1, kMostIndexHeads * arguments.groups);
  check_range("the last size of q", q.sizes[3], 1, kLargestIndexSize);
  check_rows("q", q);
  const TensorView keys = keys_of(arguments);
  const Pages pages = pages_of(arguments);
  return {q,
          keys,
          static_cast<int>(arguments.groups),
          arguments.activation,
          per_head_of(arguments),
          floats_like("k_scale", arguments.k_scale, arguments.k),
          static_cast<float>(arguments.scale.value_or(1 / std::sqrt(q.sizes[3]))),
          candidates_of(arguments),
          pages,
          arguments.return_slots,
          rule_of(arguments),
          {arguments.sum_blocks},
          chosen};
}

}  // namespace

void indexer_topk(const Context& context, const IndexerArguments& arguments, int* chosen) {
  Indexing call = checked(context, arguments, chosen);
  if (is_empty(call.q) || call.rule.width() == 0) return;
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
                                       {static_cast<int>(k)},
                                       chosen});
}

}  // namespace foveate
