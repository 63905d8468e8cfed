// A mask such as `... & (kv < end)`, where `end` is an int32 tensor without axes, hides all rows
// from there on. Kernels load those as zeros, since they may hold NaN, and 0 x NaN is NaN.
#pragma once

#include "kernels/base.h"

namespace foveate {

struct End {
  const int* at = nullptr;

  FOVEATE_INLINE int within(int length) const {
    return at == nullptr ? length : lesser(greater(*at, 0), length);
  }
};

struct Ends {
  End queries, keys;

  bool any() const { return queries.at != nullptr || keys.at != nullptr; }
  Ends transposed() const { return {keys, queries}; }
};

}  // namespace foveate
