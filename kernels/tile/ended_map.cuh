// A tensor map whose rows stop at an End, so that TMA itself gives zeros for the others.
#pragma once

#include "kernels/hw/sm90_copy.cuh"
#include "kernels/params/walk.h"

namespace foveate {

// Without kEnds it is the map itself. The thread that makes it must be the one that loads.
template <bool kEnds>
class EndedMap {
 public:
  FOVEATE_INLINE EndedMap(const TensorMap& whole, int rows, const Walk& walk, int slot)
      : map_(&whole) {
    if constexpr (kEnds) {
      TensorMap* own = walk.ended_maps + i64{blockIdx.x} * kEndedMapsPerBlock + slot;
#pragma unroll 1
      for (int i = 0; i < sizeof whole / sizeof(uint4); ++i) {
        reinterpret_cast<uint4*>(own)[i] = reinterpret_cast<const uint4*>(&whole)[i];
      }
      set_rows_of_map(own, max(rows, 1));
      map_ = own, empty_ = rows == 0;
    }
  }

  FOVEATE_INLINE const TensorMap& map() const { return *map_; }
  // A map has at least one row, but no batch -1.
  FOVEATE_INLINE Coordinates place(Coordinates at) const {
    return {at.row, at.head, kEnds && empty_ ? -1 : at.batch};
  }

 private:
  const TensorMap* map_;
  bool empty_ = false;
};

}  // namespace foveate
