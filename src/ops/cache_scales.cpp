#include "src/ops/cache_scales.h"

#include "src/ops/tensor_checks.h"

namespace foveate {
namespace {

CacheScale scale_of(std::string_view name, const std::optional<Scale>& scale,
                    const TensorView& cache) {
  if (scale.has_value() != (cache.dtype == DType::kFloat8E4M3)) {
    throw ValueError(concat(name, scale ? " is given but must be None" : " is None but is needed",
                            " for a cache in ", name_of(cache.dtype)));
  }
  if (!scale) return {};
  if (const auto* number = std::get_if<double>(&*scale)) {
    if (CacheScale::is_sound(static_cast<float>(*number))) return {static_cast<float>(*number)};
    throw ValueError(concat(name, " is ", *number, " but must be finite, and not 0"));
  }
  const auto& tensor = std::get<TensorView>(*scale);
  check_dtype(name, tensor.dtype, DType::kFloat32);
  check_device(name, tensor, cache.device);
  const bool single = std::ranges::count(sizes_of(tensor), 1) == tensor.rank;
  check_shape(single || (tensor.rank == 1 && tensor.sizes[0] == cache.sizes[2]), name, tensor,
              "must have one entry, or shape [", cache.sizes[2], "]");
  return {1, static_cast<const float*>(tensor.data), single ? 0 : tensor.strides[0]};
}

}  // namespace

void check_cache_dtypes(const TensorView& key_cache, const TensorView& value_cache, DType dtype,
                        std::string_view like) {
  if (key_cache.dtype != DType::kFloat8E4M3 && key_cache.dtype != dtype) {
    check_dtype("key_cache", key_cache.dtype, dtype,
                concat(", like ", like, ", or torch.float8_e4m3fn"));
  }
  check_dtype("value_cache", value_cache.dtype, key_cache.dtype, ", like key_cache");
}

CacheScales scales_of(const TensorView& key_cache, const std::optional<Scale>& key_scale,
                      const std::optional<Scale>& value_scale) {
  return {scale_of("key_scale", key_scale, key_cache),
          scale_of("value_scale", value_scale, key_cache), static_cast<int>(key_cache.sizes[2])};
}

Function with_key_scales(const std::optional<Function>& score_mod, const CacheScales& scales,
                         i64 heads, int device) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): it is only read.
  auto* data = const_cast<float*>(scales.keys.by_head);
  TensorView by_head = dense_view(data, DType::kFloat32, device, {scales.key_heads});
  by_head.strides[0] = scales.keys.stride;

  Function scaled;
  const int tensor = scaled.add_tensor(by_head), head = scaled.add(Op::kHead);
  const int key_head =
      scaled.add(Op::kFloorDivide, head, scaled.add_constant(heads / scales.key_heads));
  const int factor = scaled.add(Op::kSubscript, tensor, key_head), score = scaled.add(Op::kScore);
  const int product = scaled.result = scaled.add(Op::kMultiply, score, factor);
  if (!score_mod) return scaled;
  const int first = scaled.add_function(*score_mod);
  for (Instruction& instruction : std::span(scaled.code).subspan(first)) {
    if (instruction.op != static_cast<i64>(Op::kScore)) continue;
    instruction = {static_cast<i64>(Op::kCast), {product, static_cast<i64>(DType::kFloat32)}};
  }
  scaled.result = first + score_mod->result;
  return scaled;
}

}  // namespace foveate
