// The checks that sparse MLA and its indexer share.
#pragma once

#include "foveate/sparse_mla.h"
#include "kernels/params/row_format.h"
#include "kernels/params/selection.h"
#include "src/ops/tensor_checks.h"

namespace foveate {

constexpr int kLargestIndexSize = 256;

inline void check_rows(std::string_view name, const TensorView& tensor) {
  constexpr int kAlignment = 16;
  const int last = tensor.rank - 1, size = size_of(tensor.dtype);
  bool aligned = reinterpret_cast<u64>(tensor.data) % kAlignment == 0 &&
                 tensor.strides[last] == 1 && tensor.sizes[last] * size % kAlignment == 0;
  for (int axis = 0; axis < last; ++axis) {
    aligned &= tensor.sizes[axis] == 1 ||
               (tensor.strides[axis] >= 0 && tensor.strides[axis] * size % kAlignment == 0);
  }
  check_shape(aligned || is_empty(tensor), name, tensor,
              "its rows must be dense, and start and end at multiples of 16 bytes");
}

inline bool holds_bytes(const TensorView& tensor) {
  return size_of(tensor.dtype) == 1 && tensor.dtype != DType::kBool;
}

inline bool has_v4_pages(const TensorView& cache) {
  constexpr int kAlignment = V4Row::kScaleBytes;
  const auto aligned =
      (reinterpret_cast<i64>(cache.data) | (cache.sizes[0] > 1 ? cache.strides[0] : 0)) %
          kAlignment ==
      0;
  return is_empty(cache) || (aligned && cache.strides[3] == 1 &&
                             (cache.sizes[1] == 1 || cache.strides[1] == kV4KeyBytes));
}

// Of [pages, page size, groups, size], which it checks.
inline KeyRows cache_rows_of(std::string_view name, const TensorView& cache, RowFormat format) {
  const auto bytes = [&](int axis) { return cache.strides[axis] * size_of(cache.dtype); };
  i64 row_bytes = bytes(1);
  if (format == RowFormat::kV4Fp8) {
    check_shape(has_v4_pages(cache) && cache.sizes[1] <= kLongest / kV4KeyBytes, name, cache,
                "each page must be dense, start at a multiple of 8 bytes, and be under 2 GiB");
    row_bytes = sizeof(V4Row);
  } else {
    check_rows(name, cache);
  }
  return {static_cast<const u8*>(cache.data),
          0,
          row_bytes,
          bytes(2),
          bytes(0) - cache.sizes[1] * row_bytes,
          static_cast<u32>(std::max<i64>(cache.sizes[1], 1))};
}

// For the queries of `q`.
inline PerQuery per_query(std::string_view name, const std::optional<TensorView>& tensor,
                          const TensorView& q, i64 otherwise) {
  if (!tensor) return {otherwise};
  check_integer(name, tensor->dtype);
  check_device(name, *tensor, q.device);
  const bool fits =
      tensor->rank <= 2 && std::ranges::equal(sizes_of(*tensor), sizes_of(q).first(tensor->rank));
  check_shape(fits, name, *tensor, "must have shape [", q.sizes[0], "] or [", q.sizes[0], ", ",
              q.sizes[1], "]");
  const auto stride = [&](int axis) { return axis < tensor->rank ? tensor->strides[axis] : 0; };
  return {0, tensor->data, {stride(0), stride(1)}, tensor->dtype == DType::kInt64};
}

inline Horizon horizon_of(const Causality& causality, const TensorView& q, i64 keys) {
  check_range("the number of keys", keys, 0, kLongest);
  const PerQuery offset = per_query("q_offset", causality.offsets, q, causality.offset);
  return {causality.causal ? offset : PerQuery{PerQuery::kFar}, static_cast<int>(keys)};
}

}  // namespace foveate
