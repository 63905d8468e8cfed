// What the indexer's two kernels for scores share. A task is a tile of queries against a segment of
// the keys. Keys are a matmul's rows and heads its columns, so that most of the sum over heads
// stays in one thread.
#pragma once

#include "kernels/params/indexer.h"
#include "kernels/tile/register_tile.cuh"

namespace foveate::instance {

constexpr int kStageKeys = kShape.kStageKeys;

struct IndexTask {
  u32 tile;
  int batch, first_query;
  u32 first_key, end_key;
};

// Every warp finds the same tasks for itself, and passes over those without a candidate.
template <class Take>
FOVEATE_INLINE void for_each_task(const IndexerParams& params, Take take) {
  const ScoreRows& scores = params.scores;
  for (u32 ticket = blockIdx.x; ticket < scores.tiles * params.segments; ticket += gridDim.x) {
    const u32 tile = ticket % scores.tiles,
              segment_start = ticket / scores.tiles * params.segment_keys;
    const int batch = scores.batch_of(tile), first_query = scores.first_query_of(tile);
    u32 begin = ~0U, end = 0;
    for (int i = lane_index(); i < min(scores.tile_queries, scores.queries - first_query);
         i += kWarpSize) {
      const KeySpan span = params.candidates.of(batch, first_query + i);
      if (span.begin < span.end) {
        begin = lesser<u32>(begin, span.begin), end = greater<u32>(end, span.end);
      }
    }
    begin = max(__reduce_min_sync(kAllLanes, begin) / kStageKeys * kStageKeys, segment_start);
    end = min(__reduce_max_sync(kAllLanes, end), segment_start + params.segment_keys);
    if (begin < end) take(IndexTask{tile, batch, first_query, begin, end});
  }
}

using Products = Accumulator<kShape.kGroupHeads>;

// Each lane of a quad ends up with one of the four scores of its two keys for two queries.
FOVEATE_INLINE float score_of_lane(Products& products, const float (&weights)[Products::kSlots],
                                   int first_query) {
  constexpr int kSlotsPerQuery = kShape.heads / kQuad;
  float sums[2][kThreadRows] = {};
  products.for_each([&](float product, int row, int slot) {
    const int query = slot / kSlotsPerQuery - first_query;
    if (query == 0 || query == 1) {
      sums[query][row] = fmaf(weights[slot], max_or_nan(product, 0), sums[query][row]);
    }
  });
  const auto halve = [](float first, float second, int lanes) {
    const bool upper = (threadIdx.x & lanes) != 0;
    return (upper ? second : first) + __shfl_xor_sync(kAllLanes, upper ? first : second, lanes);
  };
  return halve(halve(sums[0][0], sums[0][1], 1), halve(sums[1][0], sums[1][1], 1), 2);
}

// From the products of a warp's 16 keys with one warpgroup's queries to their scores.
class HeadSums {
 public:
  static constexpr int kQueries = kShape.group_queries();

  // Of 64, the key whose scores this thread writes.
  FOVEATE_INLINE static int own_key() {
    return threadIdx.x / kWarpSize % 4 * kWarpRows + row_in_warp(threadIdx.x % 2);
  }

  FOVEATE_INLINE HeadSums(const IndexerParams& params, const IndexTask& task, int group)
      : stride_(params.scores.stride),
        to_(params.scores.row(task.tile, group * kQueries + own_query()) + own_key()) {
    const int first_query = task.first_query + group * kQueries;
    queries_ = min(kQueries, params.scores.queries - first_query);
    FOVEATE_UNROLL for (int slot = 0; slot < Products::kSlots; ++slot) {
      const int query = slot / (kShape.heads / kQuad),
                head = column_in_tile(slot % (kShape.heads / kQuad));
      const i64* strides = params.weights.strides;
      const i64 offset =
          task.batch * strides[0] + (first_query + query) * strides[1] + head * strides[2];
      weights_[slot] = query < queries_ && head < params.heads ? params.weights.data[offset] : 0;
    }
  }

  // `scale` is that of the thread's own key, or kAbsent.
  FOVEATE_INLINE void write(Products& products, u32 first_key, float scale) const {
    FOVEATE_UNROLL for (int query = 0; query < kQueries; query += 2) {
      const float score = score_of_lane(products, weights_, query) * scale;
      if (query + own_query() >= queries_) continue;
      to_[query * stride_ + first_key] = bit_cast<u32>(scale) == kAbsent ? scale : score;
    }
  }

 private:
  FOVEATE_INLINE static int own_query() { return threadIdx.x / 2 % 2; }

  i64 stride_;
  float* to_;
  int queries_;
  float weights_[Products::kSlots];
};

}  // namespace foveate::instance
