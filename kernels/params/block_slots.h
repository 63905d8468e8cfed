// Selected attention as a gather sees it: a slot for each key, and one numbering of all keys, in
// which the local ones follow the others.
#pragma once

#include "kernels/params/selected.h"

namespace foveate {

// Like SlotList. The window's keys come first, and then those of each block.
struct BlockSlots {
  static constexpr int kWindowGrain = 64;  // So no step has slots of both kinds.

  const int* blocks;
  int length;
  u32 block_size, horizon;
  WindowKeys window;  // By number. A block leaves out the keys that it has.

  FOVEATE_INLINE u32 window_slots() const { return round_up(window.size(), kWindowGrain); }

  // The slot's key, or -1 if it does not count.
  FOVEATE_INLINE int key(u32 slot) const {
    if (slot >= static_cast<u32>(length)) return -1;
    if (slot < window_slots()) {
      return slot < static_cast<u32>(window.size()) ? static_cast<int>(window.first + slot) : -1;
    }
    slot -= window_slots();
    const u32 found = blocks[slot / block_size] * block_size + slot % block_size;
    return found < horizon && !window.has(found) ? static_cast<int>(found) : -1;
  }
};

// The keys, or the values. A tensor that all batches share has a batch stride of 0.
struct JoinedRows {
  KeyRows selected, local;
};

// A group is the heads that share both their list and their keys.
struct SelectedKeys {
  BlockSets sets;
  Sight sight;
  JoinedRows keys, values;
  int key_batches, key_heads;
  int groups_per_set, groups_per_key_head;

  // The sets are ascending, so no slot has a key that is less than its place among the blocks'.
  FOVEATE_INLINE int count_slots(int window, int blocks, int horizon) const {
    return round_up(window, BlockSlots::kWindowGrain) +
           static_cast<int>(lesser<i64>(i64{blocks} * sets.block_size, horizon));
  }
  FOVEATE_INLINE int most_slots() const {
    return count_slots(lesser(sight.window, sight.near_keys()), sets.count, sight.keys);
  }

  FOVEATE_INLINE BlockSlots of(int batch, int query, int group) const {
    const i64 set = sets.number(batch, group / groups_per_set, query);
    const WindowKeys window = sight.window_of(batch, query);
    const int horizon = sight.end(batch, query), shift = sight.has_local ? sight.keys : 0;
    return {sets.blocks + set * sets.count,
            count_slots(window.size(), sets.lengths[set], horizon),
            static_cast<u32>(sets.block_size),
            static_cast<u32>(horizon),
            {window.first + shift, window.end + shift}};
  }

  FOVEATE_INLINE int key_head(int group) const { return group / groups_per_key_head; }

  FOVEATE_INLINE const u8* row(const JoinedRows& rows, int batch, int key_head, int key) const {
    const KeyRows &far = rows.selected, &near = rows.local;
    return key < sight.keys ? far.first(batch, key_head) + key * far.key_stride
                            : near.first(batch, key_head) + (key - sight.keys) * near.key_stride;
  }

  // The gradients' rows are numbered [batch][head][key], with all of the local keys' last.
  FOVEATE_INLINE i64 streams() const { return i64{key_batches} * key_heads; }
  FOVEATE_INLINE i64 stream(int batch, int group) const {
    return i64{key_batches == 1 ? 0 : batch} * key_heads + key_head(group);
  }
  FOVEATE_INLINE i64 selected_rows() const { return streams() * sight.keys; }
  FOVEATE_INLINE i64 rows() const { return selected_rows() + streams() * sight.local_keys; }
  FOVEATE_INLINE i64 row_number(i64 stream, int key) const {
    return key < sight.keys ? stream * sight.keys + key
                            : selected_rows() + stream * sight.local_keys + (key - sight.keys);
  }
};

// Contiguous. Sparse MLA has the first alone.
struct JoinedGradients {
  void* selected = nullptr;
  void* local = nullptr;
  i64 selected_rows = PerQuery::kFar;

  FOVEATE_INLINE void* row(i64 number, i64 row_bytes) const {
    return number < selected_rows ? static_cast<u8*>(selected) + number * row_bytes
                                  : static_cast<u8*>(local) + (number - selected_rows) * row_bytes;
  }
};

}  // namespace foveate
