// How the thread blocks hand on the query's gradient: see kernels/backward/relay.cuh.
#pragma once

#include "kernels/base.h"

namespace foveate {

// One for each batch, head and tile of queries. Each tile of keys that it meets has a share in it.
struct alignas(32) Baton {
  u64 progress;  // The shares that have a number, and above those, the ones that have been added.
  u32 shares;
  int lowest, highest;  // Among those tiles of keys.

  static constexpr u64 kOneAdded = u64{1} << 32;
};

}  // namespace foveate
