// The short requests of a paged call, for a back end that has kernels of their own for them.
#pragma once

#include "src/plan/work.h"

namespace foveate {

struct Decode {
  TensorView query, out;  // [request, head, row, size]
  TensorView key, value;  // [page, head, row, size]
  SegmentParams launch;
  Varlen varlen;  // It has no segments.
  PagedKeys paged_keys;
  Sinks sinks;
  bool batch_invariant;
  bool beside_long;  // Whether a launch for long requests goes with it.
  // They see the request, and a query's position plus `launch.longest_short`.
  BoundFunction mask{}, score{};
};

}  // namespace foveate
