// The host's side of paged attention: its launches, and its functions in terms of segments.
#pragma once

#include <vector>

#include "foveate/function.h"
#include "kernels/params/varlen.h"

namespace foveate {

// One for the short requests, one for the long ones, or both. Their pointers are left null.
std::vector<SegmentParams> launches_for(const Requests& requests, i64 heads_per_key_head,
                                        bool batch_invariant);

// The pairs that exist: the query is one of its segment's, and the key one of its request's.
Function real_pairs_of(const SegmentParams& launch, int device);

// `function` of a request and positions. For padding it sees the nearest that exist.
Function in_segments(const Function& function, const SegmentParams& launch, int device);

// `function` for queries that are numbered from the position `first`.
Function with_first_query(const Function& function, int first);

}  // namespace foveate
