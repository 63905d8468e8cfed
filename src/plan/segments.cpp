#include "src/plan/segments.h"

#include <algorithm>
#include <cstddef>

#include "kernels/params/walk.h"

namespace foveate {
namespace {

// Writes the start of a function, in which the batch is a segment.
class SegmentReader {
 public:
  SegmentReader(Function& to, const SegmentParams& launch, int device) : to_(to), launch_(launch) {
    const TensorView table = dense_view(launch.segments, DType::kInt32, device,
                                        {launch.count(), sizeof(Segment) / sizeof(int)});
    const int tensor = to.add_tensor(table);
    segment_ = to.add(Op::kSubscript, tensor, to.add(Op::kBatch));
  }

  int queries() const { return field(offsetof(Segment, queries)); }
  int keys() const { return field(offsetof(Segment, keys)); }

  // The outer clamps change nothing. They show that 32 bits suffice for what follows.
  int request() const {
    return widened(field(offsetof(Segment, request)), 0, launch_.requests.count - 1);
  }
  int query_position() const {
    const int row =
        to_.add(Op::kCast, held_below(Op::kQuery, queries()), static_cast<i64>(DType::kInt32));
    return widened(to_.add(Op::kAdd, row, field(offsetof(Segment, first_position))),
                   -launch_.requests.rows, launch_.requests.capacity);
  }
  int key_position() const { return held_below(Op::kKey, keys()); }

 private:
  int field(std::size_t offset) const {
    return to_.add(Op::kSubscript, segment_,
                   to_.add_constant(static_cast<i64>(offset / sizeof(int))));
  }
  int held_below(Op position, int count) const {
    const int one = to_.add_constant(1);
    const int last = to_.add(Op::kSubtract, to_.add(Op::kMaximum, count, one), one);
    return to_.add(Op::kMinimum, to_.add(position), last);
  }
  int widened(int value, i64 least, i64 most) const {
    value = to_.add(Op::kCast, value, static_cast<i64>(DType::kInt64));
    value = to_.add(Op::kMaximum, value, to_.add_integer(least));
    return to_.add(Op::kMinimum, value, to_.add_integer(most));
  }

  Function& to_;
  const SegmentParams& launch_;
  int segment_;
};

// Appends `function`, with these values in place of its inputs.
void end_with(Function& to, const Function& function,
              std::initializer_list<std::pair<Op, int>> inputs) {
  const int first = to.add_function(function);
  for (std::size_t index = first; index < to.code.size(); ++index) {
    for (const auto& [input, value] : inputs) {
      if (to.code[index].op != static_cast<i64>(input)) continue;
      to.code[index] = {static_cast<i64>(Op::kCast), {value, static_cast<i64>(DType::kInt64)}};
    }
  }
  to.result = first + function.result;
}

}  // namespace

std::vector<SegmentParams> launches_for(const Requests& requests, i64 heads_per_key_head,
                                        bool batch_invariant) {
  // A short request has one low tile for all the heads that share their keys.
  int longest_short = static_cast<int>(std::max<i64>(1, kWarpgroupRows / heads_per_key_head));
  const bool packed = requests.starts != nullptr;
  if (!batch_invariant) {
    // If that leaves no long request, a second tile costs less than a second launch.
    const bool two_suffice = requests.most_queries <= std::min(2 * longest_short, kWarpgroupRows);
    longest_short = std::clamp(requests.most_queries, 1,
                               packed && !two_suffice ? longest_short : kWarpgroupRows);
  }
  std::vector<SegmentParams> launches;
  const auto add = [&](int rows, bool of_short) {
    launches.push_back({requests, nullptr, longest_short, rows, of_short, {}, 0, 0, nullptr});
  };
  if (packed || requests.most_queries <= longest_short) add(longest_short, true);
  if (requests.most_queries > longest_short) add(2 * kWarpgroupRows, false);
  return launches;
}

Function real_pairs_of(const SegmentParams& launch, int device) {
  Function real;
  const SegmentReader segment(real, launch, device);
  const int key_exists = real.add(Op::kLess, real.add(Op::kKey), segment.keys());
  const int query_exists = real.add(Op::kLess, real.add(Op::kQuery), segment.queries());
  real.result = real.add(Op::kAnd, key_exists, query_exists);
  return real;
}

Function in_segments(const Function& function, const SegmentParams& launch, int device) {
  Function moved;
  const SegmentReader segment(moved, launch, device);
  end_with(moved, function,
           {{Op::kBatch, segment.request()},
            {Op::kQuery, segment.query_position()},
            {Op::kKey, segment.key_position()}});
  return moved;
}

Function with_first_query(const Function& function, int first) {
  Function moved;
  const int query = moved.add(Op::kQuery);
  end_with(moved, function, {{Op::kQuery, moved.add(Op::kAdd, query, moved.add_integer(first))}});
  return moved;
}

}  // namespace foveate
