// The copies that the forward loop multiplies in 8 bits, and the kernels that make them.
//
// Queries and keys are int8, after the keys' centre is taken out and both are rotated, which
// spreads a large channel over 32. Values are e4m3, and transposed.
#pragma once

#include "kernels/params/ends.h"
#include "kernels/params/varlen.h"

namespace foveate {

constexpr int kRotatedColumns = 32;  // Also the depth of one matmul.
constexpr int kGroupKeys = 16;
constexpr int kSampledKeys = 32;
constexpr int kMostNarrowedColumns = 256;

// A product is `scale * key's scale * integers' product + shift`.
struct alignas(8) QueryTerms {
  float scale, shift;
};

// The keys of one batch and head. Its copy is padded to whole tiles, at least one.
struct alignas(8) KeyStream {
  int first, keys;
};

// Both are in the order of `key_in_group`. In a regular tile all values have their stream's scale.
// In any other their scales are negated, and a key that is not finite, or whose value is not, has
// the scale NaN.
struct alignas(16) GroupScales {
  float keys[kGroupKeys], values[kGroupKeys];
};

// A thread's four scores of a group become four neighbouring bytes of a matmul's operand, so the
// values lie in that order.
FOVEATE_INLINE constexpr int key_in_group(int place) {
  return place / 4 * 2 + place % 2 + place / 2 % 2 * 8;
}

struct Narrowed {
  QueryTerms* query_terms;  // In the order of `lse`.
  KeyStream* streams;       // After the last, one more has the end as its `first`.
  int streams_per_batch;    // 0 if the batches share their keys.
  u8* values;               // [group][column][key]
  GroupScales* scales;

  FOVEATE_INLINE int stream_of(int batch, int key_head) const {
    return batch * streams_per_batch + key_head;
  }
};

struct NarrowingShape {
  int head_size, value_size;  // Without padding.
  int tile_keys;
  bool shares_key_scale;  // In a regular tile.
  bool paged, e4m3_keys;

  constexpr int key_columns() const { return round_up(head_size, kRotatedColumns); }
  constexpr int value_columns() const { return round_up(value_size, 16); }
  // That share a row of queries or keys.
  constexpr int lanes() const {
    int count = 2;
    while (count * kRotatedColumns < head_size) count *= 2;
    return count;
  }
  constexpr int tile_threads() const { return tile_keys / kGroupKeys * 32; }
};
constexpr int kQueryThreads = 256;

struct NarrowingParams {
  StridedRows query, key, value;
  Varlen varlen;  // Without pages it has only its strides.
  Pages pages;
  End keys_end;
  int batches, heads, queries, keys;  // With pages, the batches are segments.
  int key_heads, streams;
  int room;  // For so many keys, and one more tile.
  Alarm alarm;

  Narrowed to;
  u8 *query_bytes, *key_bytes;
  float* centres;       // [stream][key column]
  float* value_scales;  // Each stream's.
};

}  // namespace foveate
