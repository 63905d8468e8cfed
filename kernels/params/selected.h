// Which keys each query of selected attention uses: its list of blocks, as a set, and its window.
#pragma once

#include "kernels/params/selection.h"

namespace foveate {

struct WindowKeys {
  int first, end;

  FOVEATE_INLINE int size() const { return end - first; }
  FOVEATE_INLINE bool has(u32 key) const { return key - first < static_cast<u32>(size()); }
};

// What a query's position decides.
struct Sight {
  PerQuery offset;       // Query i sits at position i + offset.
  int keys, local_keys;  // Each is at most kMostSelectedKeys.
  int window, tokens_per_key;
  bool causal;
  bool has_local;  // If so, the window reads the local keys.

  // Of the selected keys, those before this one count.
  FOVEATE_INLINE int end(int batch, int query) const {
    if (!causal) return keys;
    const i64 tokens = greater<i64>(offset.of(batch, query) + query + 1, 0);
    return static_cast<int>(
        lesser<i64>(tokens_per_key == 1 ? tokens : tokens / tokens_per_key, keys));
  }

  FOVEATE_INLINE int near_keys() const { return has_local ? local_keys : keys; }
  FOVEATE_INLINE WindowKeys window_of(int batch, int query) const {
    return {offset.at(batch, query, near_keys(), i64{query} + 1 - window),
            offset.at(batch, query, near_keys(), i64{query} + 1)};
  }
};
constexpr int kMostSelectedKeys = 1 << 29;

// As the user gave them: int32 or int64 [batch][group][query][count].
struct UserLists {
  const void* data;
  i64 strides[4];
  bool wide;

  FOVEATE_INLINE i64 start(int batch, int group, int query) const {
    return batch * strides[0] + group * strides[1] + query * strides[2];
  }
  // It is negative unless it is one of this many blocks.
  FOVEATE_INLINE int block(i64 start, u32 entry, int blocks) const {
    const i64 at = start + entry * strides[3];
    const i64 value = wide ? static_cast<const i64*>(data)[at] : static_cast<const int*>(data)[at];
    return static_cast<u64>(value) < static_cast<u64>(blocks) ? static_cast<int>(value) : -1;
  }
};

// The lists made clean: ascending, without repeats, and of blocks with a key before `Sight::end`.
// The window changes nothing here. There are fewer than 2^31 of them.
struct BlockSets {
  int* blocks;   // [batch][group][query][count], padded with -1.
  int* lengths;  // [batch][group][query]
  int batches, groups, queries, count;
  int block_size;

  FOVEATE_INLINE i64 sets() const { return i64{batches} * groups * queries; }
  FOVEATE_INLINE i64 number(int batch, int group, int query) const {
    return (i64{batch} * groups + group) * queries + query;
  }
};

// From the lists to the sets.
struct SetsParams {
  UserLists lists;
  Sight sight;
  BlockSets sets;

  struct List {
    i64 start;
    int blocks;  // How many its query can see.
  };
  FOVEATE_INLINE List list(u32 number) const {
    const u32 stream = number / sets.queries;
    const int query = static_cast<int>(number % sets.queries);
    const int batch = static_cast<int>(stream / sets.groups);
    return {lists.start(batch, static_cast<int>(stream % sets.groups), query),
            ceil_div(sight.end(batch, query), sets.block_size)};
  }
};
constexpr int kSetsThreads = 128;

}  // namespace foveate
