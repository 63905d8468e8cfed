// Where a decoding query's keys come from, other than one list: all pages of its request, or a
// list for each of two caches.
#pragma once

#include "kernels/params/mla_cache.h"
#include "kernels/params/selection.h"
#include "kernels/params/varlen.h"

namespace foveate {

enum class SlotSource : int { kOneList, kTwoLists, kPages };

struct ListedRow {
  const u8* data;
  int scales_offset;  // If it is a V4Row.

  FOVEATE_INLINE static ListedRow of(const KeyRows& rows, int batch, int group, u32 key) {
    return {rows.first(batch, group) + rows.offset(key),
            V4Row::scales_offset(key % rows.page_size, rows.page_size)};
  }
};

// Its keys are numbered after those of the first cache.
struct SecondCache {
  Selection selection;
  KeyRows keys;
};

// Like SlotList.
struct TwoLists {
  SlotList first, second;
  int first_keys, length;

  FOVEATE_INLINE static TwoLists of(const Selection& first, const SecondCache& second, int batch,
                                    int query) {
    const SlotList one = first.of(batch, query, 0), other = second.selection.of(batch, query, 0);
    return {one, other, first.horizon.keys, one.length + other.length};
  }

  FOVEATE_INLINE int key(u32 slot) const {
    if (slot >= static_cast<u32>(length)) return -1;
    if (slot < static_cast<u32>(first.length)) return first.key(slot);
    const int found = second.key(slot - first.length);
    return found < 0 ? -1 : first_keys + found;
  }
};

// The keys of a request that one task takes.
struct KeyPiece {
  int first_key, keys;
  int seen_by_all;  // Of the task's queries, counted from the first key.
};

// As a task's split. Any other is twice its part, plus 1 for the first piece of its request.
constexpr int kWholeRequest = -1;
constexpr int kSplitPiecesOfPart = 2;  // Its first and its last.

// A request whose keys several parts of a launch share: this one, and those after it.
struct SplitRequest {
  int request, parts;
};

struct DenseKeys {
  Requests requests;
  Pages pages;
  bool causal;
  // A request's queries may come as the heads of one. Then each has this many of them.
  int heads_per_query;
  Alarm alarm;

  // The keys that a query sees. It may be negative.
  FOVEATE_INLINE int seen_by(const Segment& request, int query) const {
    return causal ? request.first_position + query + 1 : request.keys;
  }
};

// Like SlotList, for a request's keys from `first` on. They are numbered as the cache's slots.
struct PageSlots {
  const DenseKeys* dense;
  int request, first, length;

  FOVEATE_INLINE int key(u32 slot) const {
    if (slot >= static_cast<u32>(length)) return -1;
    const Pages& pages = dense->pages;
    const u32 position = first + slot;
    const u32 page = pages.checked(request, position / pages.size, dense->alarm);
    return page < pages.count ? static_cast<int>(page * pages.size + position % pages.size) : -1;
  }
};

}  // namespace foveate
