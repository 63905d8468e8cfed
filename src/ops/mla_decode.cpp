#include <utility>

#include "foveate/sparse_mla.h"
#include "src/ops/backends.h"
#include "src/ops/faults.h"
#include "src/ops/paged_checks.h"
#include "src/ops/sparse_checks.h"

namespace foveate {
namespace {

void check_decode(const Context& context, const DecodeArguments& arguments) {
  const TensorView &q = arguments.q, &cache = arguments.cache;
  check_float("q", q.dtype);
  check_dtype("cache", cache.dtype, q.dtype, ", like q");
  check_axes("q", q, context.device, 4, "[batch, queries, heads, size]");
  check_axes("cache", cache, context.device, 4, "[pages, page size, groups, size]");
  check_shape(q.sizes[3] == kMlaKeySize || q.sizes[3] == kLatentSize, "q", q,
              "its last size must be 576 or 512");
  check_shape(cache.sizes[3] == q.sizes[3], "cache", cache, "its last size must be ", q.sizes[3]);
  check_shape(cache.sizes[1] > 0, "cache", cache, "its page size must be at least 1");
  check_shape(cache.sizes[2] > 0 && q.sizes[2] % cache.sizes[2] == 0, "q", q,
              "its heads must be divisible by the ", cache.sizes[2], " groups of cache");
  check_range("the number of a request's rows", q.sizes[1] * q.sizes[2], 0, kLongest);
  check_rows("q", q);
  check_scale("sm_scale", arguments.scale);
  check_sinks(arguments.sinks, q.sizes[2], q.device);
}

// A GPU's tile takes as long for few heads as for 64, so a request's queries become the heads of
// one where their rows allow it. Sinks go by the head.
TensorView with_packed_queries(const DecodeArguments& arguments) {
  TensorView q = arguments.q;
  if (q.device != kCpu && q.sizes[2] % kTaskHeads != 0 && arguments.cache.sizes[2] == 1 &&
      !arguments.sinks && q.strides[1] == q.sizes[2] * q.strides[2]) {
    q.sizes[2] *= std::exchange(q.sizes[1], 1);
  }
  return q;
}

}  // namespace

void mla_decode(const Context& context, const DecodeArguments& arguments, void* out, float* lse) {
  check_decode(context, arguments);
  const TensorView &q = arguments.q, &cache = arguments.cache, &lengths = arguments.seq_lens;
  const auto size = [&](int axis) { return static_cast<int>(q.sizes[axis]); };
  const int capacity = check_table(arguments.block_table, lengths, cache, size(0));
  Gather call{with_packed_queries(arguments),
              cache_rows_of("cache", cache, RowFormat::kPlain),
              RowFormat::kPlain,
              kLatentSize,
              1,
              static_cast<int>(cache.sizes[2]),
              {nullptr, {}, capacity, {}, horizon_of({false}, q, cache.sizes[0] * cache.sizes[1])},
              sinks_of(arguments.sinks),
              static_cast<float>(arguments.scale.value_or(1 / std::sqrt(size(3)))),
              arguments.deterministic};
  if (call.rows() == 0) return;
  const auto backend = sparse_backend_for(context);
  Faults faults(context, Caller::kMlaDecode);
  const Requests requests{static_cast<const int*>(lengths.data),
                          nullptr,
                          lengths.strides[0],
                          0,
                          size(0),
                          size(1),
                          capacity,
                          size(1)};
  call.dense = DenseKeys{requests, pages_of(arguments.block_table, cache), arguments.causal,
                         size(2), faults.alarm()};
  backend->attend(call, {out, lse});
  faults.raise();
}

}  // namespace foveate
