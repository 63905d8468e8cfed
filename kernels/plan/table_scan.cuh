// Reads one tile of a table such as `keep[b, 0, q, kv]`, 16 entries to a load.
#pragma once

#include "kernels/plan/mask_bits.cuh"

namespace foveate::instance {

// Some consecutive entries of each of some lines. All between `begin` and `end` may be read.
struct TableBox {
  static constexpr int kChunk = 16, kAtOnce = 8;
  u64 first, begin, end;  // Addresses.
  i64 stride;
  int lines, entries;

  // A whole warp calls this. It stops once it has seen both values.
  FOVEATE_INLINE Interval<bool> range() const {
    const bool aligned = (first | stride) % kChunk == 0;
    const u32 per_line = ceil_div(entries + (aligned ? 0 : kChunk - 1), kChunk);
    u32 ones = 0, zeros = 0;
    Interval<bool> seen{true, false};
    for (u64 batch = 0; batch < u64{per_line} * lines && (seen.low || !seen.high);
         batch += kAtOnce * kWarpSize) {
      Chunk chunks[kAtOnce];
      uint4 loaded[kAtOnce] = {};
      FOVEATE_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        chunks[i] = chunk_at(batch + i * kWarpSize + lane_index(), per_line);
        if (chunks[i].whole) loaded[i] = load_once(reinterpret_cast<void*>(chunks[i].address));
      }
      FOVEATE_UNROLL for (int i = 0; i < kAtOnce; ++i) chunks[i].note(loaded[i], ones, zeros);
      seen = {__all_sync(kAllLanes, zeros == 0) != 0, __any_sync(kAllLanes, ones != 0) != 0};
    }
    return seen;
  }

 private:
  struct Chunk {
    u64 address;
    int from, to;  // Its bytes that lie in the box.
    bool whole;    // Whether the others may be read too.

    FOVEATE_INLINE void note(uint4 loaded, u32& ones, u32& zeros) const {
      const auto note_word = [&](u32 word, u32 wanted) {
        ones |= word & wanted, zeros |= ~word & wanted & 0x01010101;
      };
      const u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
      FOVEATE_UNROLL for (int i = 0; i < 4; ++i) {
        const u32 wanted = lowest_bits(8 * (to - 4 * i)) & ~lowest_bits(8 * (from - 4 * i));
        note_word(words[i], whole ? wanted : 0);
      }
#pragma unroll 1
      for (int at = whole ? to : from; at < to; ++at) {
        note_word(reinterpret_cast<const u8*>(address)[at], 0xff);
      }
    }
  };

  FOVEATE_INLINE Chunk chunk_at(u32 index, u32 per_line) const {
    const u32 line = index / per_line;
    const u64 start = first + line * stride;
    const int offset = index % per_line * kChunk - start % kChunk;
    const int to = line < lines ? min(entries - offset, kChunk) : 0;
    const u64 address = start + offset;
    return {address, max(-offset, 0), to, to > 0 && address >= begin && address + kChunk <= end};
  }
};

// It is of both values where the tile is no box of the table.
template <ReadsPairs Functor>
FOVEATE_INLINE Interval<bool> scan_table(const Functor& mask, const Tiling& tiling, Slice at,
                                         TileQueries rows, int key_tile) {
  constexpr int kLeading = Functor::kLeadingAxes;
  constexpr bool kAlongKeys = Functor::kAlongKeys;
  const Word *tensor = mask.words + Functor::kPairWord, *strides = tensor + 1 + kLeading;
  const PairSlice slice = mask.slice(at.batch, at.head);
  const int first_query = rows.first, first_key = key_tile * tiling.tile_keys;
  const int queries = rows.count, keys = tiling.keys_in(key_tile);
  const int first_line = kAlongKeys ? first_query : first_key, lines = kAlongKeys ? queries : keys;
  const int first_entry = kAlongKeys ? first_key : first_query,
            entries = kAlongKeys ? keys : queries;
  constexpr i64 kMostEntries = i64{1} << 31;
  if (tiling.line != 0 || strides[1] != 1 || first_line + lines > slice.lines ||
      first_entry + entries > slice.entries || i64{lines} * (entries + i64{32}) > kMostEntries) {
    return Interval<bool>::any();
  }
  const u64 begin = tensor[0] + (kLeading > 1 ? slice.outer * strides[-2] : 0) +
                    (kLeading > 0 ? slice.inner * strides[-1] : 0);
  return TableBox{begin + first_line * strides[0] + first_entry,
                  begin,
                  begin + (slice.lines - 1) * strides[0] + slice.entries,
                  strides[0],
                  lines,
                  entries}
      .range();
}

}  // namespace foveate::instance
