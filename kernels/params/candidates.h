// What an indexer's list may hold: which keys are scored, which blocks compete, and which are
// forced.
#pragma once

#include "kernels/params/pages.h"
#include "kernels/params/selection.h"

namespace foveate {

// Of a count. Every thread of a selection divides, and mostly by 1.
FOVEATE_INLINE int divided(u32 count, u32 divisor) {
  if (divisor == 1) [[likely]] {
    return static_cast<int>(count);
  }
  return static_cast<int>(count / divisor);
}

struct KeySpan {
  int begin, end;

  FOVEATE_INLINE int size() const { return end - begin; }
  FOVEATE_INLINE bool has(int key) const { return key >= begin && key < end; }
};

struct ListRule {
  int topk;
  int block_size = 1, init_blocks = 0, local_blocks = 0;
  bool tail = false;

  FOVEATE_INLINE int width() const { return topk + (tail ? 1 : 0); }
};

// A list is the blocks of `first`, the best of `contested`, and those of `last`.
struct Contest {
  KeySpan first, contested, last;
  int places;  // For the contested. Without any, there are none of those either.

  // Writes all but the `count` winners. Takes the entries `start`, `start + step`, ...
  FOVEATE_INLINE void complete(int* list, int width, int count, u32 start, u32 step) const {
    for (i64 entry = start; entry < width - count; entry += step) {
      if (const int behind = static_cast<int>(entry) - first.size(); behind < 0) {
        list[entry] = first.end + behind;
      } else {
        list[entry + count] = behind < last.size() ? last.begin + behind : -1;
      }
    }
  }
};

struct Candidates {
  PerQuery starts, ends;
  Horizon horizon;  // Its offset counts tokens.
  int tokens_per_key = 1;

  // The keys that are scored.
  FOVEATE_INLINE KeySpan of(int batch, int query) const {
    return below(lesser(divided(tokens(batch, query), tokens_per_key), horizon.keys), batch, query);
  }

  FOVEATE_INLINE Contest contest(int batch, int query, const ListRule& rule) const {
    const int seen = tokens(batch, query), whole = divided(seen, tokens_per_key),
              size = rule.block_size;
    // The query's own key can be forced before it is complete, and so before it exists.
    const bool begun = (rule.tail || rule.local_blocks > 0) && seen > whole * tokens_per_key;
    const KeySpan keys = below(begun ? whole + 1 : lesser(whole, horizon.keys), batch, query);
    if (keys.size() == 0) return {};
    const KeySpan all{divided(keys.begin, size), divided(keys.end - 1, size) + 1};
    const bool has_tail =
        rule.tail && keys.end * tokens_per_key >= seen && (begun || whole % size != 0);
    const int local = lesser(rule.local_blocks, all.size());
    const int end = all.end - (has_tail ? 1 : local);
    const int begin = all.begin + lesser(rule.init_blocks, end - all.begin);
    const int places = rule.topk - local - (begin - all.begin);
    return {{all.begin, begin}, {begin, places > 0 ? end : begin}, {end, all.end}, places};
  }

  // Takes the query's entries `first`, `first + step`, ...
  FOVEATE_INLINE void check_pages(const Pages& pages, int batch, int query, u32 first, u32 step,
                                  Alarm alarm) const {
    if (pages.table == nullptr) return;
    const KeySpan span = of(batch, query);
    if (span.size() == 0) return;
    for (u32 entry = span.begin / pages.size + first; entry <= (span.end - 1) / pages.size;
         entry += step) {
      pages.checked(batch, entry, alarm);
    }
  }

 private:
  // How many the query sees. Any count beyond one more key means the same.
  FOVEATE_INLINE int tokens(int batch, int query) const {
    const i64 most = lesser<i64>((i64{horizon.keys} + 1) * tokens_per_key, ~0U >> 1);
    return horizon.offset.at(batch, query, static_cast<int>(most), i64{query} + 1);
  }
  FOVEATE_INLINE KeySpan below(int limit, int batch, int query) const {
    const int end = ends.at(batch, query, limit);
    return {starts.at(batch, query, end), end};
  }
};

}  // namespace foveate
