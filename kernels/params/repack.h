#pragma once

#include "kernels/base.h"

namespace foveate {

// Copies a 16-bit tensor of any strides into dense rows of `row_stride` elements.
struct RepackParams {
  const u16* from;
  u16* to;
  i64 sizes[4], strides[4];
  i64 row_stride;
};

}  // namespace foveate
