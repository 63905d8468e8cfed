// What a mask functor needs to run on intervals, and the intervals of its hoisted values.
#pragma once

#include "kernels/expr/functor.cuh"
#include "kernels/expr/interval.h"
#include "kernels/hw/warp.cuh"
#include "kernels/params/matches.h"

namespace foveate {

template <class Stored, class Index, class... Positions>
FOVEATE_INLINE Interval<Held<Stored>> bound_load(const i64* tensor, Positions... positions) {
  const Interval<Index> box[sizeof...(positions) + 1] = {positions...};
  return bound_box(reinterpret_cast<const Stored*>(tensor[0]), tensor + 1, box,
                   sizeof...(positions));
}

template <class Bounds>
FOVEATE_INLINE Bounds hull_of_lanes(Bounds bounds) {
  bounds.zip(bounds, []<class T>(Interval<T>& bound, Interval<T>) {
    bound.low = reduce_lanes<kWarpSize>(bound.low, [](T a, T b) { return lesser(a, b); });
    bound.high = reduce_lanes<kWarpSize>(bound.high, [](T a, T b) { return greater(a, b); });
  });
  return bounds;
}

// The hull of `hoisted(i)` over i in [0, count), computed by a whole warp.
template <class Bounds, class Hoisted>
FOVEATE_INLINE Bounds bound_hoisted(int count, Hoisted hoisted) {
  Bounds bounds;
  bounds.zip(hoisted(min(lane_index(), count - 1)),
             []<class T>(Interval<T>& bound, T value) { bound = Interval<T>::of(value); });
  for (u32 i = lane_index() + kWarpSize; i < count; i += kWarpSize) {
    bounds.zip(hoisted(i), []<class T>(Interval<T>& bound, T value) {
      bound = hull(bound, Interval<T>::of(value));
    });
  }
  return hull_of_lanes(bounds);
}

}  // namespace foveate
