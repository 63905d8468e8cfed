// What the indexer's kernels for scores share. A task is a tile of lists against a segment of the
// keys.
#pragma once

#include "kernels/expr/approximate.cuh"
#include "kernels/params/indexer.h"
#include "kernels/tile/register_tile.cuh"

namespace foveate::instance {

constexpr int kStageKeys = kShape.kStageKeys;
using Products = Accumulator<128>;

struct IndexTask {
  u32 tile;
  ListPlace first;
  int lists, key_group;
  u32 first_key, end_key;
};

// Every warp finds the same tasks for itself, and passes over those without a candidate.
template <class Take>
FOVEATE_INLINE void for_each_task(const IndexerParams& params, Take take) {
  const ScoreRows& scores = params.scores;
  for (u32 ticket = blockIdx.x; ticket < scores.tiles * params.segments; ticket += gridDim.x) {
    const u32 tile = ticket % scores.tiles,
              segment_start = ticket / scores.tiles * params.segment_keys;
    const ListPlace first = scores.first_of(tile);
    u32 begin = ~0U, end = 0;
    for (int i = lane_index(); i < min(scores.tile_queries, scores.queries - first.query);
         i += kWarpSize) {
      const KeySpan span = params.candidates.of(first.batch, first.query + i);
      if (span.size() > 0) {
        begin = lesser<u32>(begin, span.begin), end = greater<u32>(end, span.end);
      }
    }
    begin = max(__reduce_min_sync(kAllLanes, begin) / kStageKeys * kStageKeys, segment_start);
    end = min(__reduce_max_sync(kAllLanes, end), segment_start + params.segment_keys);
    if (begin >= end) continue;
    take(IndexTask{tile, first, scores.lists_from(first), params.key_groups > 1 ? first.group : 0,
                   begin, end});
  }
}

// Those of a task's keys.
class KeyScales {
 public:
  FOVEATE_INLINE KeyScales(const IndexerParams& params, const IndexTask& task)
      : all_(params.scales), own_(all_.data + task.key_group * all_.strides[2]) {}

  FOVEATE_INLINE bool exist() const { return all_.data != nullptr; }
  FOVEATE_INLINE const float* at(KeyPlace key) const {
    return own_ + key.page * all_.strides[0] + key.row * all_.strides[1];
  }

 private:
  const StridedFloats<3>& all_;
  const float* own_;
};

// What `add_head` needs of a head. One that is not `real` adds nothing to a product of 0.
FOVEATE_INLINE float term_of(const IndexerParams& params, ListPlace list, int head, bool real) {
  const auto& [data, strides] = params.per_head;
  const i64 offset = list.batch * strides[0] + list.group * params.heads * strides[2] +
                     list.query * strides[1] + head * strides[2];
  // In one condition: behind branches, a task's loads would wait for each other.
  const float otherwise = kShape.exponentiates ? infinity() : static_cast<float>(real);
  const float term = real && data != nullptr ? data[offset] : otherwise;
  return kShape.exponentiates ? -kLog2E * term : term;
}

FOVEATE_INLINE float add_head(const IndexerParams& params, float sum, float product, float term) {
  if constexpr (kShape.exponentiates) {
    return sum + approximate(op::Exp2{}, fmaf(product, params.softmax_scale * kLog2E, term));
  }
  return fmaf(term, kShape.rectifies ? max_or_nan(product, 0) : product, sum);
}

// Of two lanes that differ in `bit`, the lower gets the sum of their firsts, the upper of their
// seconds.
FOVEATE_INLINE float halve(float first, float second, int bit) {
  const bool upper = (threadIdx.x & bit) != 0;
  return (upper ? second : first) + __shfl_xor_sync(kAllLanes, upper ? first : second, bit);
}

}  // namespace foveate::instance
