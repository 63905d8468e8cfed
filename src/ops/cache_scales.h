// The scales of an e4m3 cache.
#pragma once

#include "foveate/paged_attention.h"
#include "kernels/params/cache_scale.h"

namespace foveate {

// Both caches are e4m3, or have the dtype of the tensor that `like` names.
void check_cache_dtypes(const TensorView& key_cache, const TensorView& value_cache, DType dtype,
                        std::string_view like);

// It checks them.
CacheScales scales_of(const TensorView& key_cache, const std::optional<Scale>& key_scale,
                      const std::optional<Scale>& value_scale);

// `score_mod` of the score times its key head's scale, so that no kernel need know of that.
Function with_key_scales(const std::optional<Function>& score_mod, const CacheScales& scales,
                         i64 heads, int device);

}  // namespace foveate
