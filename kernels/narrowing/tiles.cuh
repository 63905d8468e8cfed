// A thread block narrows one tile of keys and values, with a warp to each group.
#pragma once

#include "kernels/narrowing/sample.cuh"
#include "kernels/narrowing/values.cuh"

namespace foveate {

template <NarrowingShape kShape>
FOVEATE_INLINE int stream_at(const NarrowingParams& params, int position) {
  if (!kShape.paged) return position / static_cast<u32>(padded_keys<kShape>(params.keys));
  return last_where(params.streams,
                    [&](int at) { return params.to.streams[at].first <= position; });
}

template <NarrowingShape kShape>
struct TileSizes {
  float keys[kShape.tile_keys], values[kShape.tile_keys];

  struct Verdict {
    float largest_key;
    bool is_regular;
  };

  // The whole warp calls this. An outlier among the keys must not cost the others their precision.
  FOVEATE_INLINE Verdict judge(float value_scale) const {
    constexpr float kOutlier = 4;
    float largest = 0, least = infinity();
    bool usual = true;
    FOVEATE_UNROLL for (int i = 0; i < kShape.tile_keys; i += kWarpSize) {
      const float key = keys[i + lane_index()];
      largest = fmaxf(largest, key), least = key > 0 ? fminf(least, key) : least;
      usual &= is_finite(key) && suits(value_scale, values[i + lane_index()]);
    }
    largest = max_lanes<kWarpSize>(largest);
    return {largest, __all_sync(kAllLanes, usual && (!kShape.shares_key_scale ||
                                                     largest <= kOutlier * least)) != 0};
  }
};

template <NarrowingShape kShape, class Stored>
FOVEATE_INLINE void narrow_tile(const NarrowingParams& params, int position,
                                TileSizes<kShape>& sizes) {
  constexpr int kRowsAtOnce = kWarpSize / kShape.lanes(), kTurns = kGroupKeys / kRowsAtOnce;
  const int stream = stream_at<kShape>(params, position);
  const KeyStream placed = params.to.streams[stream];
  const StreamRows<kShape, Stored> rows{params, stream, placed.keys};
  const int in_tile = warp_index() * kGroupKeys, first_key = position - placed.first + in_tile;
  const i64 first = position + in_tile;
  const auto key_of = [](int turn) { return turn * kRowsAtOnce + lane_index() / kShape.lanes(); };

  GroupValues<kShape, Stored> values;
  values.load(rows, first_key);
  RowPart<kShape, Stored> loaded[kTurns];
  bool real[kTurns];
  FOVEATE_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
    const Stored* row = rows.row(params.key, first_key + key_of(turn));
    loaded[turn].load(row), real[turn] = row != nullptr;
  }
  const float value_scale = params.value_scales[stream];
  values.store(params.to.values + first * kShape.value_columns(), value_scale,
               sizes.values + in_tile);

  RotatedPart<kShape> keys[kTurns];
  FOVEATE_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
    const float share = real[turn] ? -1 : 0;
    loaded[turn].beside(params.centres + i64{stream} * kShape.key_columns(),
                        [&](int i, float entry, float centre) {
                          keys[turn].values[i] = fmaf(centre, share, entry);
                        });
    const float size = keys[turn].rotate();
    if (loaded[turn].part() == 0) sizes.keys[in_tile + key_of(turn)] = size;
  }
  __syncthreads();

  const auto [largest, is_regular] = sizes.judge(value_scale);
  const auto key_scale = [&, shares = kShape.shares_key_scale && is_regular,
                          largest = largest](int key) {
    const float value = sizes.values[in_tile + key];
    return keys[0].scale_for(shares ? largest
                                    : (is_finite(value) ? sizes.keys[in_tile + key] : value));
  };
  FOVEATE_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
    keys[turn].store(params.key_bytes + (first + key_of(turn)) * kShape.key_columns(),
                     key_scale(key_of(turn)));
  }
  if (const int place = lane_index(); place < kGroupKeys) {
    GroupScales& scales = params.to.scales[first / kGroupKeys];
    const float own = value_scale_for(sizes.values[in_tile + key_in_group(place)], value_scale);
    scales.keys[place] = key_scale(key_in_group(place));
    scales.values[place] = is_regular ? own : -own;
  }
}

}  // namespace foveate
