#include "foveate/paged_attention.h"
#include "src/ops/backends.h"
#include "src/ops/cache_scales.h"
#include "src/ops/faults.h"
#include "src/ops/tensor_checks.h"

namespace foveate {
namespace {

bool has_aligned_chunks(const TensorView& tensor) {
  constexpr i64 kWidestAccess = 16;
  const int last = tensor.rank - 1, bytes = size_of(tensor.dtype);
  auto offsets = reinterpret_cast<i64>(tensor.data);
  for (int axis = 0; axis < last; ++axis) offsets |= tensor.strides[axis] * bytes;
  return tensor.strides[last] == 1 && tensor.sizes[last] % AppendedRows::kChunk == 0 &&
         offsets % std::min(i64{AppendedRows::kChunk} * bytes, kWidestAccess) == 0;
}

// It checks them.
AppendedRows appended(std::string_view name, const TensorView& rows, std::string_view cache_name,
                      const TensorView& cache, i64 tokens) {
  check_axes(name, rows, cache.device, 3, "[tokens, heads, head size]");
  const i64 wanted[] = {tokens, cache.sizes[2], cache.sizes[3]};
  check_shape(std::ranges::equal(sizes_of(rows), wanted), name, rows, "must have shape ",
              Sizes{wanted}, ", to suit slots and ", cache_name);
  for (int axis = 0; axis < 4; ++axis) {
    check_shape(cache.strides[axis] != 0 || cache.sizes[axis] == 1 || is_empty(cache), cache_name,
                cache, "must not be expanded, since it is written");
  }
  return {rows.data,
          cache.data,
          {rows.strides[0], rows.strides[1], rows.strides[2]},
          {cache.strides[0], cache.strides[1], cache.strides[2], cache.strides[3]},
          static_cast<int>(cache.sizes[3]),
          has_aligned_chunks(rows) && has_aligned_chunks(cache)};
}

}  // namespace

void append_to_cache(const Context& context, const AppendArguments& arguments) {
  const auto& [key, value, key_cache, value_cache, slots, key_scale, value_scale] = arguments;
  check_float("key", key.dtype);
  check_dtype("value", value.dtype, key.dtype, ", like key");
  check_cache_dtypes(key_cache, value_cache, key.dtype, "key");
  for (const auto& [name, cache] :
       {std::pair{"key_cache", &key_cache}, {"value_cache", &value_cache}}) {
    check_axes(name, *cache, context.device, 4, "[pages, page size, heads, head size]");
  }
  check_shape(std::ranges::equal(sizes_of(key_cache).first(3), sizes_of(value_cache).first(3)),
              "value_cache", value_cache, "must have key_cache's pages, page size and heads");
  check_integer("slots", slots.dtype);
  check_axes("slots", slots, context.device, 1, "[tokens]");

  Faults faults(context, Caller::kAppendToCache);
  AppendParams params{appended("key", key, "key_cache", key_cache, slots.sizes[0]),
                      appended("value", value, "value_cache", value_cache, slots.sizes[0]),
                      scales_of(key_cache, key_scale, value_scale),
                      slots.data,
                      slots.strides[0],
                      key_cache.sizes[0] * key_cache.sizes[1],
                      static_cast<int>(slots.sizes[0]),
                      static_cast<int>(key_cache.sizes[1]),
                      slots.dtype == DType::kInt64,
                      {}};
  const auto backend = backend_for(context);
  if (params.tokens == 0 || params.chunks_per_token() == 0) return;
  params.alarm = faults.alarm();
  backend->append(key.dtype, key_cache.dtype == DType::kFloat8E4M3, params);
  faults.raise();
}

}  // namespace foveate
