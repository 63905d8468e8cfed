#pragma once

#include "kernels/base.h"

namespace foveate {

// Copies a tensor of any strides into dense rows, padded with zeros. Strides count bytes.
struct RepackParams {
  const u8* from;
  u8* to;
  i64 sizes[4], strides[4];
  i64 row_stride;
  int element_bytes;
};

}  // namespace foveate
