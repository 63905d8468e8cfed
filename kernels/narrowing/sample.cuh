// A thread block looks at a few keys of one stream, for their centre and their values' scale. Any
// centre and scale give the right result, so they need only be near, and not be moved by outliers.
#pragma once

#include "kernels/narrowing/rows.cuh"

namespace foveate {

template <NarrowingShape kShape>
FOVEATE_INLINE i64 padded_keys(int keys) {
  return round_up<i64>(max(keys, 1), kShape.tile_keys);
}

// The whole warp calls this. Only requests that have a segment take room.
template <NarrowingShape kShape>
FOVEATE_INLINE KeyStream place_stream(const NarrowingParams& params, int stream) {
  i64 first = stream * padded_keys<kShape>(params.keys), length = padded_keys<kShape>(params.keys);
  int keys = params.keys_end.within(params.keys);
  if constexpr (kShape.paged) {
    const int request = stream / params.key_heads;
    first = length = keys = 0;
    for (int index = lane_index(); index < params.batches; index += kWarpSize) {
      const Segment segment = params.varlen.segments[index];
      if (segment.queries == 0 || segment.first_position + segment.queries != segment.keys)
        continue;
      const i64 own = padded_keys<kShape>(segment.keys);
      if (segment.request < request) first += own * params.key_heads;
      if (segment.request == request) length = own, keys = segment.keys;
    }
    length = sum_lanes<kWarpSize>(length), keys = sum_lanes<kWarpSize>(keys);
    first = sum_lanes<kWarpSize>(first) + stream % params.key_heads * length;
  }
  const bool fits = first + length <= params.room;
  const KeyStream placed{static_cast<int>(lesser<i64>(first, params.room)), fits ? keys : 0};
  if (lane_index() == 0) {
    if (!fits) params.alarm.raise(Fault::kNarrowedKeys, 0, 0, params.room / params.key_heads);
    params.to.streams[stream] = placed;
    if (stream + 1 == params.streams) {
      params.to.streams[stream + 1] = {static_cast<int>(lesser<i64>(first + length, params.room))};
    }
  }
  return placed;
}

// One warp to each key.
template <NarrowingShape kShape, class Stored>
FOVEATE_INLINE void sample_stream(const NarrowingParams& params, int stream) {
  static_assert(kSampledKeys == kWarpSize && kShape.key_columns() <= kWarpSize * kChunkColumns);
  __shared__ int keys;
  __shared__ float key_sizes[kSampledKeys], value_sizes[kSampledKeys];
  __shared__ Chunk<Stored> sampled[kSampledKeys][kWarpSize];
  const int warp = warp_index(), lane = lane_index();
  if (warp == 0) {
    const KeyStream placed = place_stream<kShape>(params, stream);
    if (lane == 0) keys = placed.keys;
  }
  __syncthreads();

  const StreamRows<kShape, Stored> rows{params, stream, keys};
  const int at = static_cast<int>(i64{max(keys - 1, 0)} * warp / (kSampledKeys - 1));
  const auto key = Chunk<Stored>::template of<kShape.head_size>(rows.row(params.key, at), lane);
  const auto value =
      Chunk<Stored>::template of<kShape.value_size>(rows.row(params.value, at), lane);
  const float key_size = size_across<kWarpSize>(key.size()),
              value_size = size_across<kWarpSize>(value.size());
  sampled[warp][lane] = key;
  if (lane == 0) key_sizes[warp] = key_size, value_sizes[warp] = value_size;
  __syncthreads();

  // Padding may be most of a stream, and hold anything.
  const auto counts = [](float size) { return size > 0 && is_finite(size); };
  constexpr float kOutlier = 16;
  const float own = key_sizes[lane];
  const float least = -max_lanes<kWarpSize>(counts(own) ? -own : -infinity());
  const u32 usual = __ballot_sync(kAllLanes, counts(own) && own <= kOutlier * least);
  if (const int column = threadIdx.x; column < kShape.key_columns()) {
    float sum = 0;
    FOVEATE_UNROLL for (int i = 0; i < kSampledKeys; ++i) {
      if ((usual >> i & 1) != 0) {
        sum += sampled[i][column / kChunkColumns].at(column % kChunkColumns);
      }
    }
    params.centres[i64{stream} * kShape.key_columns() + column] = sum / max(count_bits(usual), 1);
  }

  // The typical value gets a size of 16 to 32, midway in e4m3's range.
  const bool counted = counts(value_sizes[lane]);
  const float mean_exponent = sum_lanes<kWarpSize>(counted ? __log2f(value_sizes[lane]) : 0.F) /
                              max(count_bits(__ballot_sync(kAllLanes, counted)), 1);
  if (threadIdx.x == 0) params.value_scales[stream] = power_of_two_below(exp2f(mean_exponent - 4));
}

}  // namespace foveate
