// Wide heads leave the launch over the keys no room for the query's gradient. So it stores the
// scores' gradients, and a second launch multiplies them by the keys: five matmuls in all. The two
// take turns, in rounds of as many heads as scratch holds.
#pragma once

#include "kernels/params/rows.h"
#include "kernels/params/walk.h"

namespace foveate {

// A block is kKeys keys by a strip of queries, in the form that a matmul reads. Only those of the
// plan's kept tiles are written.
struct StoredScores {
  static constexpr int kKeys = 64, kBytes = kKeys * kWarpRows * 2;
  u8* blocks;      // [head][block of keys][strip]
  u32 first_head;  // The round's, numbered through all batches.
  u32 key_blocks, strips;

  FOVEATE_INLINE i64 bytes_of_head() const { return i64{key_blocks} * strips * kBytes; }
  FOVEATE_INLINE u8* first_block(u32 head, u32 key_block) const {
    return blocks + u64{(head - first_head) * key_blocks + key_block} * strips * kBytes;
  }

  // A strip's queries are shuffled, so that the four which a thread holds lie side by side.
  FOVEATE_INLINE static constexpr u32 query_at(u32 place) {
    return place / 2 % 2 * 8 + place / 4 * 2 + place % 2;
  }
  FOVEATE_INLINE static constexpr u32 offset_of(u32 key, u32 place) {
    return place / 8 * (kBytes / 2) + key * 16 + place % 8 * 2;
  }
};

struct FromScoresShape {
  static constexpr int kQueries = 2 * kWarpgroupRows, kStrips = kQueries / kWarpRows;
  static constexpr int kThreads = (kStrips + 1) * 32;
  int head_size;

  constexpr int stage_bytes() const {
    return tile_bytes(StoredScores::kKeys, head_size) + kStrips * StoredScores::kBytes;
  }
  constexpr int stages() const { return (shared_budget(1) - 1024) / stage_bytes(); }
  constexpr int shared_bytes() const { return stages() * stage_bytes() + 1024; }
};

struct FromScoresParams {
  TensorMap keys;
  Walk walk;  // Its schedule is over the queries, but its plan is that of the launch over the keys.
  StoredScores stored;
  StridedRows d_query;
  float factor;
};

}  // namespace foveate
