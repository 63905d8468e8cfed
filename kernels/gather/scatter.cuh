// Adds a step's share to the gradients of its keys, and rounds the sums at the end.
//
// To be repeatable, a first pass sums the sizes of each key's shares exactly. With that bound the
// second can add them as integers, two to each atomic, where their order changes no bit.
#pragma once

#include "kernels/gather/task.cuh"
#include "kernels/tile/register_tile.cuh"
#include "kernels/tile/shared_sums.cuh"

namespace foveate {

// Values that have rows of their own have sums and bounds of their own.
template <class Element, GatherShape kShape, bool kOfValues = false>
class Scatter {
 public:
  // A patch's rows are 16 of the step's slots, and its columns one slab.
  using Patch = Accumulator<kSlabColumns>;

  // `keys` are those slots', with -1 in an unused one.
  FOVEATE_INLINE Scatter(const GatherParams& params, const GatherTask& task, const int* keys)
      : params_(params),
        keys_(keys),
        first_key_(kShape.selects
                       ? params.selected.stream(task.batch, task.group)
                       : i64{task.batch} * params.selection.horizon.keys * params.schedule.groups +
                             task.group) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int key = keys[row_in_warp(row)];
      const bool scales = kShape.sums == KeySums::kFixed && key >= 0;
      sizes_[row] = scales ? units_for(params.bounds.values[bound_of(params, number_of(key))]) : 0;
      if constexpr (kKeepsNumbers) {
        FOVEATE_UNROLL for (int quad = 0; quad < kQuads; ++quad) numbers_[row][quad] =
            find_number(row, quad);
      }
    }
  }

  FOVEATE_INLINE void add(Patch& patch, int slab) {
    if constexpr (kShape.sums == KeySums::kMeasure) {
      patch.for_each(
          [&](float value, int row, int) { sizes_[row] = max_or_nan(sizes_[row], fabsf(value)); });
    } else {
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) add_row(patch, row, slab);
    }
  }

  FOVEATE_INLINE void end_step() const {
    if constexpr (kShape.sums == KeySums::kMeasure) {
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        const float size =
            reduce_lanes<kQuad>(sizes_[row], [](float a, float b) { return max_or_nan(a, b); });
        const int key = keys_[row_in_warp(row)];
        if (threadIdx.x % kQuad == row && key >= 0) {
          add_to<true>(params_.bounds, bound_of(params_, number_of(key)), size + kLeastBound);
        }
      }
    }
  }

  // One warp to each key.
  FOVEATE_INLINE static void finish(const GatherParams& params, i64 number) {
    const float* sums = sums_of(params, number);
    const JoinedGradients& gradients = kOfValues ? params.d_values : params.d_keys;
    auto* to = static_cast<Element*>(gradients.row(number, kRealColumns * sizeof(Element)));
    FOVEATE_UNROLL for (int first = 0; first < kColumns; first += kSlabColumns) {
      const int column = first + 2 * lane_index();
      float2 two;
      if constexpr (kShape.sums == KeySums::kFloat) {
        // The columns lie as they were added.
        const auto at = [&](int slot) {
          return sums[(slot / kWords * kQuad + column % 8 / 2) * kWords + slot % kWords];
        };
        two = {at(column / 8 * 2), at(column / 8 * 2 + 1)};
      } else {
        const float bound = params.bounds.values[bound_of(params, number)];
        const float unit = bound < infinity() ? 1 / units_for(bound) : bound - bound;
        const i64 both = *reinterpret_cast<const i64*>(sums + column);
        const int low = static_cast<int>(both);
        two = {low * unit, static_cast<int>((both - low) >> 32) * unit};
      }
      if (column < kRealColumns) store_pair(to + column, two.x, two.y);
    }
  }

 private:
  static constexpr int kRealColumns = kOfValues ? kShape.value_columns : kShape.columns;
  static constexpr int kColumns = round_up(kRealColumns, kSlabColumns);
  static constexpr bool kFixed = kShape.sums == KeySums::kFixed;
  static constexpr int kWords = kFixed ? 2 : (kShape.warps.portable() ? 1 : 4);  // Of one addition.
  static constexpr int kLineColumns = 32, kLineSlots = kLineColumns / kQuad;
  static constexpr int kQuads = kLineSlots / kWords;  // That add one line together.
  static constexpr bool kKeepsNumbers = !kShape.warps.portable();
  static constexpr u32 kUnused = ~0U;             // The sums of so many keys would take a terabyte.
  static constexpr float kLeastBound = 0x1p-80F;  // Where exact sums end.

  // The power of two that takes the bound to just below 2^30.
  FOVEATE_INLINE static float units_for(float bound) {
    const u32 exponent = bit_cast<u32>(fmaxf(bound, kLeastBound)) >> 23;
    return bit_cast<float>((2 * 127 + 29 - exponent) << 23);
  }

  FOVEATE_INLINE i64 number_of(int key) const {
    if constexpr (kShape.selects) return params_.selected.row_number(first_key_, key);
    return first_key_ + i64{key} * params_.schedule.groups;
  }
  FOVEATE_INLINE static i64 bound_of(const GatherParams& params, i64 number) {
    return kOfValues ? params.key_rows + number : number;
  }
  FOVEATE_INLINE static float* sums_of(const GatherParams& params, i64 number) {
    return (kOfValues ? params.value_sums : params.key_sums) + number * kColumns;
  }

  FOVEATE_INLINE u32 find_number(int row, int quad) const {
    const int key = keys_[row_in_warp(row) / kQuads * kQuads + quad];
    return key < 0 ? kUnused : static_cast<u32>(number_of(key));
  }

  // The cache takes a line of additions about as fast as a part of one. So a few quads trade their
  // values until they all hold the same line of one key, then of the next.
  FOVEATE_INLINE void add_row(Patch& patch, int row, int slab) const {
    u32 numbers[kQuads];
    float* to[kQuads];
    FOVEATE_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      numbers[quad] = kKeepsNumbers ? numbers_[row][quad] : find_number(row, quad);
      to[quad] = as_base(sums_of(params_, numbers[quad]) + threadIdx.x % (kQuads * kQuad) * kWords);
    }
    FOVEATE_UNROLL for (int first = 0; first < Patch::kSlots; first += kLineSlots) {
      Choose<kFixed, int, float> words[kLineSlots];
      FOVEATE_UNROLL for (int i = 0; i < kLineSlots; ++i) {
        if constexpr (kFixed) {
          words[i] = __float2int_rn(patch.at(row, first + i) * sizes_[row]);
        } else {
          words[i] = patch.at(row, first + i);
        }
      }
      FOVEATE_UNROLL for (int bit = 1; bit < kQuads; bit *= 2) {
        FOVEATE_UNROLL for (int i = 0; i < kLineSlots; ++i) {
          if ((i & bit * kWords) == 0) {
            transpose_pair(words[i], words[i + bit * kWords], bit * kQuad);
          }
        }
      }
      FOVEATE_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
        if (numbers[quad] == kUnused) continue;
        float* at = to[quad] + slab * kSlabColumns + first * kQuad;
        const auto* own = words + quad * kWords;
        if constexpr (kFixed) {
          add_to(reinterpret_cast<i64*>(at), (i64{own[1]} << 32) + own[0]);
        } else {
          add_to<kWords>(at, own);
        }
      }
    }
  }

  const GatherParams& params_;
  const int* keys_;
  i64 first_key_;  // In selected attention, its stream.
  u32 numbers_[kThreadRows][kQuads];
  float sizes_[kThreadRows];  // When measuring, the largest entry. In fixed point, units in 1.
};

}  // namespace foveate
