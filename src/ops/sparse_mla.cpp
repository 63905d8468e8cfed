#include "foveate/sparse_mla.h"

#include "src/ops/backends.h"
#include "src/ops/sparse_checks.h"

namespace foveate {
namespace {

Selection selection_of(const SparseArguments& arguments, const TensorView& indices,
                       const std::optional<TensorView>& lengths, i64 keys, bool extra = false) {
  const TensorView& q = arguments.q;
  const i64 groups = arguments.kv.sizes[2];
  const char* name = extra ? "extra_indices" : "indices";
  check_dtype(name, indices.dtype, DType::kInt32);
  check_device(name, indices, q.device);
  const bool by_group = indices.rank == 4 && indices.sizes[2] == groups;
  check_shape((by_group || indices.rank == 3) && indices.sizes[0] == q.sizes[0] &&
                  indices.sizes[1] == q.sizes[1],
              name, indices, "must have shape [", q.sizes[0], ", ", q.sizes[1], ", ", groups,
              ", topk] or [", q.sizes[0], ", ", q.sizes[1], ", topk]");
  check_sizes(name, indices);
  const int last = indices.rank - 1;
  return {static_cast<const int*>(indices.data),
          {indices.strides[0], indices.strides[1], by_group ? indices.strides[2] : 0,
           indices.strides[last]},
          static_cast<int>(indices.sizes[last]),
          per_query(extra ? "extra_topk_length" : "topk_length", lengths, q, PerQuery::kFar),
          horizon_of(arguments.causality, q, keys)};
}

KeyRows key_rows_of(const TensorView& kv) {
  const auto bytes = [&](int axis) { return kv.strides[axis] * size_of(kv.dtype); };
  return {static_cast<const u8*>(kv.data), bytes(0), bytes(1), bytes(2), 0, 1};
}

SecondCache second_cache_of(const SparseArguments& arguments, const ExtraCache& extra,
                            const Gather& call) {
  const TensorView &cache = extra.cache, &first = arguments.kv;
  if (!arguments.paged || arguments.causality.causal) {
    throw ValueError("extra_cache is given, but needs a paged cache and no causal mask");
  }
  if (size_of(first.dtype) != 1 || !holds_bytes(cache)) {
    check_dtype("extra_cache", cache.dtype, first.dtype, ", like cache");
  }
  check_axes("extra_cache", cache, first.device, 4, "[pages, page size, 1, size]");
  check_shape(cache.sizes[2] == 1 && cache.sizes[3] == first.sizes[3], "extra_cache", cache,
              "must have shape [pages, page size, 1, ", first.sizes[3], "], like cache");
  const SecondCache second{selection_of(arguments, extra.indices, extra.topk_length,
                                        cache.sizes[0] * cache.sizes[1], true),
                           cache_rows_of("extra_cache", cache, call.format)};
  check_range("the number of keys in both caches",
              i64{call.selection.horizon.keys} + second.selection.horizon.keys, 0, kLongest);
  check_range("the number of slots in both lists",
              i64{call.selection.slots} + second.selection.slots, 0, kLongest);
  return second;
}

enum class Use { kAttention, kWeights, kIndex };

Gather checked(const Context& context, const SparseArguments& arguments, Use use) {
  const TensorView &q = arguments.q, &kv = arguments.kv;
  const bool paged = arguments.paged, quantized = paged && holds_bytes(kv);
  const char* q_name = use == Use::kIndex ? "index_q" : "q";
  const char* kv_name = use == Use::kIndex ? "index_k" : (paged ? "cache" : "kv");
  check_float(q_name, q.dtype);
  if (quantized) {
    check_dtype(q_name, q.dtype, DType::kBFloat16, " for an FP8 cache");
  } else {
    check_dtype(kv_name, kv.dtype, q.dtype,
                paged ? ", like q, or torch.uint8" : ", like the query");
  }
  check_axes(q_name, q, context.device, 4, "[batch, queries, heads, size]");
  check_axes(kv_name, kv, context.device, 4,
             paged ? "[pages, page size, 1, size]" : "[batch, keys, groups, size]");
  const i64 size = q.sizes[3], groups = kv.sizes[2];
  if (use != Use::kAttention) {
    const int largest = use == Use::kIndex ? kLargestIndexSize : kMlaKeySize;
    check_shape(size >= 8 && size <= largest && size % 8 == 0, q_name, q,
                "its last size must be a multiple of 8, up to ", largest);
  } else {
    check_shape(size == kMlaKeySize || size == kLatentSize, q_name, q,
                "its last size must be 576 or 512");
  }
  const RowFormat packed = size == kLatentSize ? RowFormat::kV4Fp8 : RowFormat::kMlaFp8;
  const i64 packed_size = packed == RowFormat::kV4Fp8 ? kV4KeyBytes : sizeof(QuantizedRow);
  const RowFormat format = quantized ? packed : RowFormat::kPlain;
  const i64 row_size = quantized ? packed_size : size;
  check_shape(kv.sizes[3] == row_size, kv_name, kv, "its last size must be ", row_size,
              quantized ? ", to suit q's" : "");
  check_shape(paged || kv.sizes[0] == q.sizes[0], kv_name, kv, "must have the query's batch size, ",
              q.sizes[0]);
  check_shape(paged ? groups == 1 : groups > 0, kv_name, kv, "must have ", paged ? "" : "at least ",
              "one group");
  check_shape(q.sizes[2] % groups == 0, q_name, q, "its heads must be divisible by the ", groups,
              " groups of ", kv_name);
  check_rows(q_name, q);
  if (!paged) check_rows(kv_name, kv);
  check_scale("sm_scale", arguments.scale);
  check_sinks(arguments.sinks, q.sizes[2], q.device);
  Gather call{q,
              paged ? cache_rows_of(kv_name, kv, format) : key_rows_of(kv),
              format,
              use == Use::kAttention ? kLatentSize : 0,
              paged ? 1 : kv.sizes[0],
              static_cast<int>(groups),
              selection_of(arguments, arguments.indices, arguments.topk_length,
                           paged ? kv.sizes[0] * kv.sizes[1] : kv.sizes[1]),
              sinks_of(arguments.sinks),
              static_cast<float>(arguments.scale.value_or(1 / std::sqrt(size))),
              arguments.deterministic};
  if (arguments.extra) call.second = second_cache_of(arguments, *arguments.extra, call);
  return call;
}

Gather checked_for_training(const Context& context, const SparseArguments& arguments, Use use) {
  if (arguments.paged) throw ValueError("a paged cache is for inference alone");
  return checked(context, arguments, use);
}

Gather checked_for_loss(const Context& context, const SparseArguments& arguments, Use use) {
  const Gather call = checked_for_training(context, arguments, use);
  check_shape(call.groups == 1, "kv", arguments.kv, "for the indexer's loss must have one group");
  return call;
}

Gather checked_index(const Context& context, const SparseArguments& index, bool rectifies) {
  Gather call = checked_for_loss(context, index, Use::kIndex);
  call.index_floor = rectifies ? 0 : -infinity();
  return call;
}

}  // namespace

void sparse_mla(const Context& context, const SparseArguments& arguments,
                const SparseResults& results) {
  const Gather call = checked(context, arguments, Use::kAttention);
  if (call.rows() > 0) sparse_backend_for(context)->attend(call, results);
}

void sparse_mla_backward(const Context& context, const SparseArguments& arguments,
                         const SparseResults& results, const SparseGradients& gradients) {
  const Gather call = checked_for_training(context, arguments, Use::kAttention);
  const TensorView &q = call.q, &d_out = gradients.out;
  const TensorView out =
      dense_view(results.out, q.dtype, q.device, {q.sizes[0], q.sizes[1], q.sizes[2], kLatentSize});
  constexpr const char* kName = "out's gradient";
  check_dtype(kName, d_out.dtype, q.dtype);
  check_device(kName, d_out, q.device);
  check_shape(d_out.sizes == out.sizes, kName, d_out, "must have shape ", Sizes{sizes_of(out)});
  check_rows(kName, d_out);
  sparse_backend_for(context)->differentiate(
      call, {gradients.q,
             {gradients.kv},
             out,
             d_out,
             {results.lse, gradients.lse, gradients.sinks, call.sinks}});
}

void quantize_mla_cache(const Context& context, const TensorView& kv, void* cache) {
  check_float("kv", kv.dtype);
  check_axes("kv", kv, context.device, 2, "[rows, 576]");
  check_shape(kv.sizes[1] == kMlaKeySize, "kv", kv, "its last size must be ", kMlaKeySize);
  check_rows("kv", kv);
  if (is_empty(kv)) return;
  sparse_backend_for(context)->quantize(
      kv.dtype, {kv.data, kv.sizes[0], kv.strides[0], static_cast<QuantizedRow*>(cache)});
}

void index_scores_and_targets(const Context& context, const SparseArguments& index,
                              const SparseArguments& attention, const float* weights, float* scores,
                              float* targets) {
  const Gather of_index = checked_for_loss(context, index, Use::kIndex);
  const Gather call = checked_for_loss(context, attention, Use::kAttention);
  check_shape(of_index.key_rows() == call.key_rows(), "kv", attention.kv, "must have index_k's ",
              index.kv.sizes[1], " keys");
  if (call.rows() == 0 || of_index.rows() == 0) return;
  mean_attention_weights(context, attention, nullptr, targets);
  index_scores(context, index, weights, scores);
}

void index_scores(const Context& context, const SparseArguments& index, const float* weights,
                  float* scores, bool rectifies) {
  const Gather call = checked_index(context, index, rectifies);
  if (call.rows() == 0) return;
  sparse_backend_for(context)->sum_heads(call, GatherJob::kSumScores, weights, scores);
}

void mean_attention_weights(const Context& context, const SparseArguments& attention,
                            const float* lse, float* targets) {
  const bool attends = lse == nullptr && !is_empty(attention.q);
  const Gather call =
      checked_for_loss(context, attention, attends ? Use::kAttention : Use::kWeights);
  if (call.rows() == 0) return;
  const auto backend = sparse_backend_for(context);
  if (attends) {
    auto* own = static_cast<float*>(context.allocate(call.rows() * sizeof(float)));
    backend->attend(call, {nullptr, own});
    lse = own;
  }
  backend->sum_heads(call, GatherJob::kSumWeights, lse, targets);
}

void index_scores_backward(const Context& context, const SparseArguments& index,
                           const float* weights, const IndexGradients& gradients, bool rectifies) {
  const Gather call = checked_index(context, index, rectifies);
  sparse_backend_for(context)->differentiate(call, {.d_query = gradients.q,
                                                    .d_keys = {gradients.kv},
                                                    .weights = weights,
                                                    .d_scores = gradients.scores,
                                                    .d_weights = gradients.weights});
}

}  // namespace foveate
