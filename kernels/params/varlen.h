// Requests of different lengths. Each one's queries are cut into segments, which the loop takes for
// batches. Where the keys lie is another matter: see pages.h.
#pragma once

#include "kernels/params/cache_scale.h"
#include "kernels/params/pages.h"
#include "kernels/params/rows.h"

namespace foveate {

struct Segment {
  int request;
  int first_row, queries;  // In the query tensor. An unused segment has no queries.
  int first_position, keys;
};

struct Varlen {
  const Segment* segments;
  i64 lse_strides[3];  // [request][head][row]

  FOVEATE_INLINE i64 lse_index(int request, int head, int row) const {
    return request * lse_strides[0] + head * lse_strides[1] + row * lse_strides[2];
  }
};

// Whatever their tensors hold, all rows and keys lie within bounds.
struct Requests {
  const int *lengths, *starts;  // Without `starts`, each request has `rows` rows of its own.
  i64 length_stride, start_stride;
  int count, rows, capacity;
  int most_queries;

  FOVEATE_INLINE int start(int request) const {
    return starts == nullptr ? 0 : lesser(greater(starts[request * start_stride], 0), rows);
  }
  FOVEATE_INLINE Segment whole(int request) const {
    const int first = start(request), end = starts == nullptr ? rows : start(request + 1);
    const int queries = greater(end - first, 0),
              keys = lesser(greater(lengths[request * length_stride], 0), capacity);
    return {request, first, queries, keys - queries, keys};
  }

  FOVEATE_INLINE bool has_sound_length(int request) const {
    return static_cast<u32>(lengths[request * length_stride]) <= static_cast<u32>(capacity);
  }
  FOVEATE_INLINE void check(int request, Alarm alarm) const {
    if (!has_sound_length(request)) {
      alarm.raise(Fault::kLength, request, 0, lengths[request * length_stride]);
    }
    if (starts == nullptr) return;
    const int first = starts[request * start_stride], end = starts[(request + 1) * start_stride];
    if (request == 0 && first != 0) return alarm.raise(Fault::kQueryStart, 0, 0, first);
    if (first < 0 || first > rows) return;  // The request before has reported it.
    if (end < first || end > rows) return alarm.raise(Fault::kQueryStart, request + 1, 0, end);
    if (end - first > most_queries) alarm.raise(Fault::kQueryCount, request, 0, end - first);
  }
};

// Short requests are one segment each, and have a launch to themselves. In the other, a request's
// segments start at a place that follows from its first row, so no sum over requests is needed.
struct SegmentParams {
  Requests requests;
  Segment* segments;
  int longest_short, segment_rows;
  bool of_short;

  // Packed rows that no request has get zeros, and lse -inf.
  StridedRows out;
  int heads, element_bytes;
  float* lse;

  // Of a call's launches, one has these. Without a table, it checks no pages.
  Alarm alarm{};
  Pages pages{};
  CacheScales scales{};

  FOVEATE_INLINE i64 entries_to_check() const {
    return pages.table == nullptr ? 0 : i64{requests.count} * (requests.capacity / pages.size);
  }

  FOVEATE_INLINE i64 first_segment_of(i64 request) const {
    if (of_short) return request;
    if (requests.starts == nullptr) return request * ceil_div(requests.rows, segment_rows);
    const i64 row =
        request < requests.count ? requests.start(static_cast<int>(request)) : requests.rows;
    // A long request has this many rows for each segment. That may number fewer than a spare one
    // for every request does.
    const int least_rows = lesser(longest_short + 1, segment_rows / 2);
    const bool by_rows = requests.rows / least_rows < requests.count + requests.rows / segment_rows;
    return by_rows ? row / least_rows : request + row / segment_rows;
  }
  FOVEATE_INLINE i64 count() const { return first_segment_of(requests.count); }

  // A request's last queries come first: under most masks they have the most keys.
  FOVEATE_INLINE Segment segment(i64 index) const {
    const int request =
        last_where(requests.count, [&](int at) { return first_segment_of(at) <= index; });
    const Segment all = requests.whole(request);
    const i64 pieces = ceil_div(all.queries, segment_rows),
              piece = pieces - 1 - (index - first_segment_of(request));
    if ((all.queries <= longest_short) != of_short || piece < 0 || piece >= pieces) return {};
    const auto skipped = static_cast<int>(piece * segment_rows);
    return {request, all.first_row + skipped, lesser(segment_rows, all.queries - skipped),
            all.first_position + skipped, all.keys};
  }

  // Takes the items `first`, `first + step`, ...
  FOVEATE_INLINE void write(i64 first, i64 step) const {
    for (i64 index = first; index < count(); index += step) segments[index] = segment(index);
    if (alarm.report != nullptr) check(first, step);
    clear_padding(first, step);
  }

  FOVEATE_INLINE void clear_padding(i64 first, i64 step) const {
    if (requests.starts == nullptr || !of_short) return;
    const i64 used = requests.start(requests.count), bytes = i64{out.columns} * element_bytes;
    for (i64 at = used * heads + first; at < i64{requests.rows} * heads; at += step) {
      u8* row = static_cast<u8*>(out.data) +
                (at % heads * out.strides[1] + at / heads * out.strides[2]) * element_bytes;
      for (i64 i = 0; i < bytes; ++i) row[i] = 0;
      if (lse != nullptr) lse[at] = -infinity();
    }
  }

  FOVEATE_INLINE void check(i64 first, i64 step) const {
    scales.check(first, step, alarm);
    for (i64 request = first; request < requests.count; request += step) {
      requests.check(static_cast<int>(request), alarm);
    }
    for (i64 at = first, end = entries_to_check(); at < end; at += step) {
      const i64 width = requests.capacity / pages.size, entry = at % width;
      const auto request = static_cast<int>(at / width);
      const Segment all = requests.whole(request);
      if (all.queries > 0 && entry * pages.size < all.keys && requests.has_sound_length(request)) {
        pages.checked(request, entry, alarm);
      } else if (step == 1) {
        at += width - entry - 1;  // The rest of this request's are unused too.
      }
    }
  }
};

}  // namespace foveate
