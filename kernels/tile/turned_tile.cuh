// A tile of e4m3 values, transposed as an 8-bit matmul needs them. Each group of keys is dense, so
// that any run of groups is one plain copy.
#pragma once

#include "kernels/hw/sm90_wgmma_bytes.cuh"
#include "kernels/hw/warp.cuh"
#include "kernels/params/narrowing.h"

namespace foveate {

template <int kKeys, int kColumns>
struct alignas(128) TurnedTile {
  static constexpr int kGroupBytes = kColumns * kGroupKeys;
  u8 groups[kKeys / kGroupKeys][kGroupBytes];

  struct Operand {
    MatrixDescriptor first;
    FOVEATE_INLINE BlocksDescriptor step(int index) const {
      return {first.advanced(index * 2 * kGroupBytes)};
    }
  };
  FOVEATE_INLINE Operand from_column(int column) const {
    return {
        MatrixDescriptor::at(shared_address(groups), kGroupBytes).advanced(column * kGroupKeys)};
  }
};

}  // namespace foveate
