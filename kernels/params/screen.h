// The arguments of the kernel that finds the pages which a mask hides.
#pragma once

#include "kernels/params/plan.h"
#include "kernels/params/varlen.h"

namespace foveate {

struct ScreenParams {
  Plan plan;
  const Segment* segments;
  int segment_count;
  Pages pages;
  int* seen;  // [request][entry]
  i64 width;
  Alarm alarm;

  // Whether this segment is in use, and of the same request as the one before it.
  FOVEATE_INLINE bool continues(int at) const {
    return at > 0 && segments[at].queries > 0 && segments[at - 1].queries > 0 &&
           segments[at].request == segments[at - 1].request;
  }
};
constexpr int kScreenThreads = 256;

}  // namespace foveate
