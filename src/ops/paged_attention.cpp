#include "foveate/paged_attention.h"

#include "src/expr/plain.h"
#include "src/ops/backends.h"
#include "src/ops/bound_call.h"
#include "src/ops/cache_scales.h"
#include "src/ops/faults.h"
#include "src/ops/paged_checks.h"
#include "src/ops/tensor_checks.h"
#include "src/plan/segments.h"

namespace foveate {
namespace {

// [request, head, row, size]. Packed rows are the same for every request.
TensorView by_request(TensorView rows, i64 requests) {
  if (rows.rank == 4) return rows;
  rows.rank = 4;
  rows.sizes = {std::max<i64>(requests, 1), rows.sizes[1], rows.sizes[0], rows.sizes[2]};
  rows.strides = {0, rows.strides[1], rows.strides[0], rows.strides[2]};
  return rows;
}

// [page, head, row, size]
TensorView by_page(TensorView cache) {
  std::swap(cache.sizes[1], cache.sizes[2]), std::swap(cache.strides[1], cache.strides[2]);
  if (cache.sizes[0] == 0) cache.sizes[0] = 1, cache.sizes[2] = 0;
  return cache;
}

std::vector<SegmentParams> launches_of(const PagedArguments& paged, const Requests& requests) {
  return launches_for(requests, paged.query.sizes[1] / paged.key_cache.sizes[2],
                      paged.deterministic);
}

Pages pages_of(const PagedArguments& paged) {
  return foveate::pages_of(paged.block_table, paged.key_cache);
}

// The call with the keys' scale as part of its own, or of its score function.
struct ScaledCall : PagedArguments {
  CacheScales cache_scales;

  explicit ScaledCall(const PagedArguments& paged)
      : PagedArguments(paged), cache_scales(scales_of(key_cache, key_scale, value_scale)) {
    if (cache_scales.keys.by_head != nullptr && !is_empty(query)) {
      score_mod = with_key_scales(score_mod, cache_scales, query.sizes[1], query.device);
    } else if (key_scale) {
      scale = scale.value_or(1 / std::sqrt(key_cache.sizes[3])) * cache_scales.keys.number;
      check_scale("scale times key_scale", scale);
    }
  }

  PagedKeys keys(Alarm alarm, StepPlans* step) const {
    return {pages_of(*this),
            mask_mod.has_value(),
            alarm,
            {cache_scales.values, static_cast<u32>(query.sizes[1] / key_cache.sizes[2])},
            step};
  }
};

Varlen varlen_of(const SegmentParams& launch, i64 heads) {
  const i64 rows = launch.requests.rows;
  if (launch.requests.starts != nullptr) return {launch.segments, {0, 1, heads}};
  return {launch.segments, {heads * rows, rows, 1}};
}

// None, unless the launch is of short requests that have keys.
std::optional<Decode> decode_of(const ScaledCall& paged, const SegmentParams& launch,
                                const TensorView& out, const PagedKeys& keys, bool beside_long) {
  const Requests& requests = launch.requests;
  if (!launch.of_short || requests.count == 0 || requests.capacity == 0) return std::nullopt;
  const i64 heads = paged.query.sizes[1];
  const MaskShape shape{requests.count, heads, i64{requests.capacity} + launch.longest_short,
                        requests.capacity};
  const auto scale =
      static_cast<float>(paged.scale.value_or(1 / std::sqrt(paged.key_cache.sizes[3])));
  const auto bound = [&](const std::optional<Function>& given, const Function& plain, Role role) {
    if (!given) return bind(plain, role, shape, scale);
    return bind(with_first_query(*given, -launch.longest_short), role, shape, scale);
  };
  return Decode{by_request(paged.query, requests.count),
                out,
                by_page(paged.key_cache),
                by_page(paged.value_cache),
                launch,
                varlen_of(launch, heads),
                keys,
                sinks_of(paged.sinks),
                paged.deterministic,
                beside_long,
                bound(paged.mask_mod, keep_all(), Role::kMask),
                bound(paged.score_mod, plain_score(), Role::kScore)};
}

void write_segments(const Context& context, Backend& backend, SegmentParams& launch,
                    StepPlans* step) {
  const auto write = [&](Segment* memory) {
    launch.segments = memory;
    backend.write_segments(launch);
  };
  const i64 count = launch.count() + 1;
  const auto key = [&] {
    std::string bytes = "segments";
    append_bytes(bytes, &launch.requests), append_bytes(bytes, &launch.pages);
    append_bytes(bytes, &launch.longest_short);
    return bytes;
  };
  void* own = step == nullptr ? context.allocate(count * sizeof(Segment)) : nullptr;
  launch.segments = shared_or_own(step, static_cast<Segment*>(own), key, count, write);
}

// Calls `use(call)` for the launch as a call of the ordinary loop.
template <class Use>
auto with_call(const Context& context, const ScaledCall& paged, const SegmentParams& launch,
               const AttentionResults& results, const PagedKeys& keys, Use use,
               std::function<void()> start_beside = {}) {
  const Requests& requests = launch.requests;
  const i64 heads = paged.query.sizes[1];
  const Segments segments{varlen_of(launch, heads), keys, paged.deterministic,
                          real_pairs_of(launch, context.device), std::move(start_beside)};
  AttentionArguments arguments{by_request(paged.query, requests.count),
                               by_page(paged.key_cache),
                               by_page(paged.value_cache),
                               {},
                               segments.real_pairs,
                               {},
                               paged.sinks,
                               paged.scale,
                               true,
                               {}};
  arguments.precision = paged.precision;
  if (paged.score_mod) arguments.score_mod = in_segments(*paged.score_mod, launch, context.device);
  if (paged.mask_mod) {
    arguments.mask_mod =
        conjunction(segments.real_pairs, in_segments(*paged.mask_mod, launch, context.device));
  }
  const MaskShape shape{launch.count(), heads, launch.segment_rows, requests.capacity};
  return use(BoundCall(context, arguments, results, shape, &segments));
}

}  // namespace

void paged_attention(const Context& context, const PagedArguments& arguments, const TensorView& out,
                     float* lse) {
  const Requests requests = check_paged(context, arguments);
  const ScaledCall scaled(arguments);
  check_paged_output(arguments, out);
  if (is_empty(out)) return;
  const auto backend = backend_for(context);
  Faults faults(context, Caller::kPagedAttention);
  const TensorView rows = by_request(out, requests.count);
  std::vector<SegmentParams> launches = launches_of(arguments, requests);
  for (SegmentParams& launch : launches) {
    launch.out = rows_of(rows), launch.lse = lse;
    launch.heads = static_cast<int>(rows.sizes[1]), launch.element_bytes = size_of(rows.dtype);
  }
  SegmentParams& first = launches.front();
  first.alarm = faults.alarm(), first.scales = scaled.cache_scales;
  // Two layers' masks may read other values at one address.
  const bool reads_tensors = arguments.mask_mod && !arguments.mask_mod->tensors.empty();
  StepPlans* const step = reads_tensors ? nullptr : context.step;
  const auto with_segments = [&](SegmentParams& launch, auto use,
                                 std::function<void()> beside = {}) {
    // The first launch also checks the layer's own scales, and clears its padding.
    StepPlans* const sharing = &launch == &first ? nullptr : step;
    write_segments(context, *backend, launch, sharing);
    faults.raise();
    if (requests.count == 0) return;
    with_call(context, scaled, launch, {rows, lse}, scaled.keys(faults.alarm(), sharing), use,
              std::move(beside));
  };
  const auto attend = [&](const BoundCall& call) { call.attend(*backend); };

  const std::optional<Decode> decode =
      decode_of(scaled, first, rows, scaled.keys(faults.alarm(), step), launches.size() > 1);
  const auto decoding = decode ? backend->prepare_decode(*decode) : nullptr;
  if (!decode || decoding == nullptr) {
    if (!arguments.mask_mod) first.pages = pages_of(arguments);
    for (SegmentParams& launch : launches) with_segments(launch, attend), faults.raise();
    return;
  }
  if (!decode->mask.unsure.empty() || !decode->score.unsure.empty()) {
    with_segments(first, [&](const BoundCall& call) { call.check_indices(*backend); });
  }
  if (decode->beside_long) {
    // The short requests' kernel checks only the pages that it reads.
    SegmentParams& last = launches.back();
    if (!arguments.mask_mod) last.alarm = faults.alarm(), last.pages = pages_of(arguments);
    with_segments(last, attend, [&] { decoding->start(); });
  } else {
    decoding->start();
  }
  decoding->finish();
  faults.raise();
}

Explanation explain(const Context& context, const PagedArguments& arguments,
                    const std::string& arch) {
  const Requests requests = check_paged(context, arguments);
  const ScaledCall scaled(arguments);
  if (is_empty(arguments.query) || requests.count == 0) return {.backend = "none"};
  const auto backend = backend_for(context, arch);
  const TensorView out = dense_view(nullptr, arguments.query.dtype, context.device,
                                    {1, 1, 1, arguments.value_cache.sizes[3]});
  const SegmentParams launch = launches_of(arguments, requests).back();
  const PagedKeys keys = scaled.keys({}, nullptr);
  if (const std::optional<Decode> decode = decode_of(scaled, launch, out, keys, false)) {
    if (const auto decoding = backend->prepare_decode(*decode)) return decoding->describe();
  }
  return with_call(context, scaled, launch, {out}, keys,
                   [&](const BoundCall& call) { return call.describe(*backend); });
}

}  // namespace foveate
