// Adds a step's share to the gradients of its keys, and rounds the sums at the end.
//
// To be repeatable, a first pass sums the sizes of each key's shares exactly. With that bound the
// second can add them as integers, two to each atomic, where their order changes no bit.
#pragma once

#include "kernels/gather/storage.cuh"
#include "kernels/tile/shared_sums.cuh"

namespace foveate {

template <class Element, GatherShape kShape>
class Scatter {
 public:
  // A patch's rows are the step's slots, and its columns one slab.
  using Patch = Accumulator<kSlabColumns>;

  FOVEATE_INLINE Scatter(const GatherParams& params, const GatherStep& step) : params_(params) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int key = step.keys[row_in_group(row)];
      const i64 in_batches = i64{step.task.batch} * params.selection.horizon.keys + key;
      numbers_[row] = key < 0 ? -1 : in_batches * params.schedule.groups + step.task.group;
      const bool scales = kShape.sums == KeySums::kFixed && key >= 0;
      sizes_[row] = scales ? units_for(params.bounds.values[numbers_[row]]) : 0;
    }
  }

  FOVEATE_INLINE void add(Patch& patch, int slab) {
#if PAIR
    if constexpr (kShape.sums == KeySums::kFloat) {
      const bool odd = lane_index() & 4;
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        const i64 other = __shfl_xor_sync(kAllLanes, numbers_[row], 4);
        const i64 n0 = odd ? other : numbers_[row], n1 = odd ? numbers_[row] : other;
        FOVEATE_UNROLL for (int slot = 0; slot < Patch::kSlots; slot += 8) {
          float a[4], b[4];
          FOVEATE_UNROLL for (int i = 0; i < 4; ++i) {
            const float got = __shfl_xor_sync(
                kAllLanes, odd ? patch.at(row, slot + i) : patch.at(row, slot + 4 + i), 4);
            a[i] = odd ? got : patch.at(row, slot + i),
            b[i] = odd ? patch.at(row, slot + 4 + i) : got;
          }
          float* to = params_.key_sums + slab * kSlabColumns + slot * 4 + lane_index() % 8 * 4;
          if (n0 >= 0) add_to(to + n0 * kColumns, float4{a[0], a[1], a[2], a[3]});
          if (n1 >= 0) add_to(to + n1 * kColumns, float4{b[0], b[1], b[2], b[3]});
        }
      }
      return;
    }
#endif
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      if (kShape.sums != KeySums::kMeasure && numbers_[row] < 0) continue;
      float* to = params_.key_sums + numbers_[row] * kColumns +
                  threadIdx.x % kQuad * (kShape.sums == KeySums::kFloat ? 4 : 2);
      to = as_base(to) + slab * kSlabColumns;
      FOVEATE_UNROLL for (int slot = 0; slot < Patch::kSlots; slot += 2) {
        const float low = patch.at(row, slot), high = patch.at(row, slot + 1);
        if constexpr (kShape.sums == KeySums::kMeasure) {
          sizes_[row] = max_or_nan(sizes_[row], max_or_nan(fabsf(low), fabsf(high)));
        } else if constexpr (kShape.sums == KeySums::kFixed) {
          add_to(
              reinterpret_cast<i64*>(to + slot * kQuad),
              (i64{__float2int_rn(high * sizes_[row])} << 32) + __float2int_rn(low * sizes_[row]));
        } else if (slot % 4 == 0) {
          add_to(to + slot * kQuad,
                 float4{low, high, patch.at(row, slot + 2), patch.at(row, slot + 3)});
        }
      }
    }
  }

  FOVEATE_INLINE void end_step() const {
    if constexpr (kShape.sums == KeySums::kMeasure) {
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        const float size =
            reduce_lanes<kQuad>(sizes_[row], [](float a, float b) { return max_or_nan(a, b); }) +
            kLeastBound;
        if (threadIdx.x % kQuad == row && numbers_[row] >= 0)
          add_to<true>(params_.bounds, numbers_[row], size);
      }
    }
  }

  // One warp to each key.
  FOVEATE_INLINE static void finish(const GatherParams& params) {
    const i64 number = warp_in_grid();
    if (number >= params.bounds.count) return;
    const float* sums = params.key_sums + number * kColumns;
    FOVEATE_UNROLL for (int first = 0; first < kColumns; first += kSlabColumns) {
      const int column = first + 2 * lane_index();
      float2 two;
      if constexpr (kShape.sums == KeySums::kFloat) {
        // Each 16 columns lie as a quad holds them.
        two = *reinterpret_cast<const float2*>(sums + column / 16 * 16 + column % 8 * 2 +
                                               column / 8 % 2 * 2);
      } else {
        const float bound = params.bounds.values[number];
        const float unit = bound < infinity() ? 1 / units_for(bound) : bound - bound;
        const i64 both = *reinterpret_cast<const i64*>(sums + column);
        const int low = static_cast<int>(both);
        two = {low * unit, static_cast<int>((both - low) >> 32) * unit};
      }
      Element* to = static_cast<Element*>(params.d_keys) + number * kShape.columns + column;
      if (column < kShape.columns) *reinterpret_cast<u32*>(to) = pack_pair<Element>(two.x, two.y);
    }
  }

 private:
  static constexpr int kColumns = kShape.padded_columns();
  static constexpr float kLeastBound = 0x1p-80F;  // Where exact sums end.

  // The power of two that takes the bound to just below 2^30.
  FOVEATE_INLINE static float units_for(float bound) {
    const u32 exponent = bit_cast<u32>(fmaxf(bound, kLeastBound)) >> 23;
    return bit_cast<float>((2 * 127 + 29 - exponent) << 23);
  }

  const GatherParams& params_;
  i64 numbers_[kThreadRows];  // Among all keys, or -1.
  float sizes_[kThreadRows];  // When measuring, the largest entry. In fixed point, units in 1.
};

}  // namespace foveate
