// How a cache stores a row. That is independent of where the row lies, and of what reads it.
#pragma once

#include "kernels/params/mla_cache.h"

namespace foveate {

enum class RowFormat : int {
  kPlain,   // In the query's dtype. Any other is expanded to that as it is loaded.
  kMlaFp8,  // QuantizedRow.
  kV4Fp8    // V4Row.
};

constexpr int kLongestPackedRow = sizeof(QuantizedRow);

}  // namespace foveate
