#pragma once

#include "kernels/base.h"

namespace foveate {

// Copies a tensor of any strides into dense rows, padded with zeros. Strides count 16-bit units.
struct RepackParams {
  const u16* from;
  u16* to;
  i64 sizes[4], strides[4];
  i64 row_stride;
  int element_units;
};

}  // namespace foveate
