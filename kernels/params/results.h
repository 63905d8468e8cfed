// Where a forward kernel leaves its results. Statistics are contiguous, one for each row.
#pragma once

#include "kernels/params/cache_scale.h"
#include "kernels/params/rows.h"
#include "kernels/params/sinks.h"

namespace foveate {

// What the output is multiplied by, if the values are in e4m3.
struct ValueScale {
  CacheScale scale{};
  u32 heads_per_key_head = 1;

  FOVEATE_INLINE float of(u32 head) const {
    if (scale.by_head == nullptr) return scale.number;  // Spares the division.
    return scale.of(static_cast<int>(head / heads_per_key_head));
  }
};

struct Results {
  StridedRows out;
  float* lse;  // This and `max_scores` may be null.
  float* max_scores;
  Sinks sinks;
  float kept_scale;    // 1 / (1 - the probability of dropping).
  float score_factor;  // Positive. What the score functor leaves to the softmax to multiply by.

  // With several splits, what each leaves for the combine kernel.
  float* split_out;         // [row][split][column]
  float* split_statistics;  // [row][split][maximum, sum]

  ValueScale value_scale{};
};

// The largest weight in each square block, which starts as 0. A weight's bits sort as it does, with
// NaN on top, so the order in which rows arrive changes nothing.
struct BlockMaxima {
  u32* bits;  // [batch][head][query block][key block]
  int block;  // A multiple of kPooledRows.
  int query_blocks, key_blocks;

  FOVEATE_INLINE u32* row_of(i64 stream, int query) const {
    return bits + (stream * query_blocks + query / block) * key_blocks;
  }
};
constexpr int kPooledRows = 16;

constexpr int kCombineThreads = 128;

}  // namespace foveate
