// Where each label lies among the keys, for masks with a term such as `id[q] == id[kv]`.
//
// Intervals rule such a term out only if the labels are in order. The stretch of keys that holds a
// row's labels rules it out however they are numbered.
#pragma once

#include "kernels/params/plan.h"

namespace foveate {

constexpr int kMostMatches = 4;  // Such terms in one mask. Any others are left to intervals.

// Equal values have equal labels.
template <class T>
FOVEATE_INLINE u64 label_of(T value) {
  if constexpr (Real<T>) return value == 0 ? 0 : bit_cast<u64>(static_cast<double>(value));
  if constexpr (!Real<T>) return static_cast<u64>(value);
}

// A stretch of keys. Zeros mean none, and both fields only rise as it grows.
struct Reach {
  u32 not_first, end;

  FOVEATE_INLINE static Reach of(u32 key) { return {~key, key + 1}; }

  // `raise(field, value)` takes the greater, atomically if need be.
  template <class Raise>
  FOVEATE_INLINE void include(Reach other, Raise raise) {
    raise(not_first, other.not_first);
    raise(end, other.end);
  }
};

// A bit for each term whose labels lie outside `tiles` tiles of keys.
FOVEATE_INLINE u32 terms_apart(const Reach* reaches, int terms, const Tiling& tiling,
                               i64 first_tile, int tiles) {
  u32 apart = 0;
  for (int term = 0; term < terms; ++term) {
    const bool meets = ~reaches[term].not_first < (first_tile + tiles) * tiling.tile_keys &&
                       first_tile * tiling.tile_keys < reaches[term].end;
    apart |= u32{!meets} << term;
  }
  return apart;
}

// A hash table from labels to reaches for each slice and term. It starts as zeros. Two labels with
// one tag may share an entry, which only widens their reach.
struct MatchTables {
  struct Entry {
    u32 tag;
    Reach reach;
  };
  Entry* entries = nullptr;  // [slice][term][entry]
  int terms = 0;
  u32 size = 0;  // Of one table. It can never fill.

  FOVEATE_INLINE i64 count(const Tiling& tiling) const { return tiling.slices() * terms * size; }

  // `claim(field, tag)` returns the field, having atomically set it if it was 0.
  template <class Claim, class Raise>
  FOVEATE_INLINE void enter(i64 slice, int term, u64 label, u32 key, Claim claim,
                            Raise raise) const {
    probe(slice, term, label, claim).reach.include(Reach::of(key), raise);
  }

  FOVEATE_INLINE Reach find(i64 slice, int term, u64 label) const {
    return probe(slice, term, label, [](u32& field, u32) { return field; }).reach;
  }

 private:
  // The label's entry, or else the empty one that it would take.
  template <class Read>
  FOVEATE_INLINE Entry& probe(i64 slice, int term, u64 label, Read read) const {
    constexpr u64 kGoldenRatio = 0x9e3779b97f4a7c15;
    u64 hash = (label ^ label >> 32) * kGoldenRatio;
    hash = (hash ^ hash >> 32) * kGoldenRatio;
    const u32 tag = greater(static_cast<u32>(hash), 1U);
    Entry* table = entries + (slice * terms + term) * size;
    for (auto at = static_cast<u32>((hash >> 32) * size >> 32);; at = at + 1 < size ? at + 1 : 0) {
      const u32 found = read(table[at].tag, tag);
      if (found == tag || found == 0) return table[at];
    }
  }
};

}  // namespace foveate
