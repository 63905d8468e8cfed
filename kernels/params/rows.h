#pragma once

#include "kernels/base.h"

namespace foveate {

struct Coordinates {
  int row, head, batch;
};

// A tensor of four axes, of which the last is dense.
struct StridedRows {
  void* data;
  i64 strides[3];
  int columns;

  template <class Element>
  FOVEATE_INLINE Element* row(int batch, int head, int index) const {
    return static_cast<Element*>(data) + batch * strides[0] + head * strides[1] +
           index * strides[2];
  }
};

}  // namespace foveate
