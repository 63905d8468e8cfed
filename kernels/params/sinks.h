#pragma once

#include "kernels/expr/element.h"

namespace foveate {

struct Sinks {
  enum Format : int { kNone, kFloat, kHalf, kBFloat16 };
  const void* data = nullptr;
  i64 stride = 0;
  Format format = kNone;

  FOVEATE_INLINE bool given() const { return format != kNone; }
  FOVEATE_INLINE float of(int head) const {
    if (format == kFloat) return static_cast<const float*>(data)[head * stride];
    const u16 bits = static_cast<const u16*>(data)[head * stride];
    return format == kHalf ? decode(Half{bits}) : decode(BFloat16{bits});
  }
};

}  // namespace foveate
