// The largest weight in each block. Weights are known only when a row ends, so until then a warp
// keeps each of its rows' largest score in each cell of keys.
#pragma once

#include "kernels/forward/epilogue.cuh"

namespace foveate {

template <ForwardShape kShape>
class Pooling {
 public:
  FOVEATE_INLINE Pooling(const ForwardParams& params, int warp) : params_(params), warp_(warp) {
    if constexpr (kOn) {
      for (int at = lane_index(); at < params.pooling.cells_per_warp * kQuad; at += kWarpSize) {
        reinterpret_cast<float4*>(cells())[at] = nothing();
      }
      __syncwarp();
    }
  }

  // A task's first step has its last keys.
  FOVEATE_INLINE void begin_task(int first_key) {
    if constexpr (kOn) end_ = static_cast<u32>(first_key) / kKeys + kCells;
  }

  FOVEATE_INLINE void note(Accumulator<kShape.tile_keys>& scores, int first_key) const {
    if constexpr (kOn) {
      float* to = cells() + static_cast<u32>(first_key) / kKeys * kWarpRows +
                  lane_index() / kQuad * kThreadRows + row_to_finish();
      FOVEATE_UNROLL for (int cell = 0; cell < kCells; ++cell) {
        float top[kThreadRows];
        FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
          top[row] = scores.at(row, cell * kSlots);
          FOVEATE_UNROLL for (int slot = 1; slot < kSlots; ++slot) {
            top[row] = fmaxf(top[row], scores.at(row, cell * kSlots + slot));
          }
        }
        transpose_pair(top[0], top[1], 1);
        float mine = fmaxf(top[0], top[1]);
        mine = fmaxf(mine, __shfl_xor_sync(kAllLanes, mine, 2));
        if (threadIdx.x % kQuad < kThreadRows) to[cell * kWarpRows] = mine;
      }
    }
  }

  // A quad takes a cell, and each of its lanes four rows. It leaves the cells empty again.
  FOVEATE_INLINE void finish_task(const Task& task, const OnlineSoftmax& softmax) const {
    if constexpr (kOn) {
      const Schedule& schedule = params_.walk.schedule;
      const u32 first_query = task.first_query + warp_ * kWarpRows;
      const float own = score_of_weight_one(softmax, first_query);
      float ones[4];
      FOVEATE_UNROLL for (int i = 0; i < 4; ++i) {
        ones[i] = __shfl_sync(kAllLanes, own, (threadIdx.x % kQuad * 2 + i / 2) * kQuad + i % 2);
      }
      const BlockMaxima& results = params_.pooling.results;
      u32* to = results.row_of(i64{task.batch} * schedule.heads + task.first_head, first_query);
      const u32 cells_per_block = results.block / kKeys;
      float4* from = reinterpret_cast<float4*>(cells()) + lane_index();
      __syncwarp();
      for (int first = 0; first < end_; first += kPooledAtOnce) {
        constexpr int kQuads = kWarpSize / kQuad, kLoads = kPooledAtOnce / kQuads;
        float4 loaded[kLoads];
        FOVEATE_UNROLL for (int i = 0; i < kLoads; ++i) {
          loaded[i] = from[first * kQuad + i * kWarpSize];
        }
        FOVEATE_UNROLL for (int i = 0; i < kLoads; ++i) {
          from[first * kQuad + i * kWarpSize] = nothing();
          const float4 four = loaded[i];
          const float gap = reduce_lanes<kQuad>(
              max_or_nan(max_or_nan(gap_to(ones[0], four.x), gap_to(ones[1], four.y)),
                         max_or_nan(gap_to(ones[2], four.z), gap_to(ones[3], four.w))),
              [](float a, float b) { return max_or_nan(a, b); });
          if (threadIdx.x % kQuad != 0 || gap == -infinity()) continue;
          const u32 cell = first + i * kQuads + lane_index() / kQuad;
          atomicMax(to + cell / cells_per_block,
                    __float_as_uint(approximate(op::Exp2{}, gap * params_.exponent_scale)));
        }
      }
      __syncwarp();
    }
  }

 private:
  static constexpr bool kOn = kShape.pooled_keys > 0;
  static constexpr int kKeys = kOn ? kShape.pooled_keys : kShape.tile_keys;
  static constexpr int kCells = kShape.tile_keys / kKeys, kSlots = kKeys / kQuad;

  FOVEATE_INLINE static float4 nothing() {
    return {-infinity(), -infinity(), -infinity(), -infinity()};
  }

  // A masked cell or a row of padding counts for nothing, even where the other is NaN.
  FOVEATE_INLINE static float gap_to(float one, float score) {
    return score == -infinity() || one == infinity() ? -infinity() : score - one;
  }

  // For `row_to_finish()`. Infinite where the row has no weights.
  FOVEATE_INLINE float score_of_weight_one(const OnlineSoftmax& softmax, u32 first_query) const {
    float sums[] = {softmax.sum[0], softmax.sum[1]};
    transpose_pair(sums[0], sums[1], 1);
    float sum = sums[0] + sums[1];
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    const bool real = first_query + row_in_warp(row_to_finish()) < params_.walk.schedule.queries;
    const float maximum = row_to_finish() != 0 ? softmax.maximum[1] : softmax.maximum[0];
    return real && sum != 0 ? maximum + __fdividef(__log2f(sum), params_.exponent_scale)
                            : infinity();
  }

  FOVEATE_INLINE float* cells() const {
    const i64 warp = blockIdx.x * (kShape.tile_rows() / kWarpRows) + warp_;
    return params_.pooling.cells + warp * params_.pooling.cells_per_warp * kWarpRows;
  }

  const ForwardParams& params_;
  int warp_, end_ = 0;
};

}  // namespace foveate
