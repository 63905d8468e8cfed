// From a tile's integer products to its weights in e4m3. That format spans few powers of two, so
// each tile's weights are relative to its own largest.
#pragma once

#include "kernels/forward/epilogue.cuh"
#include "kernels/tile/e4m3.cuh"

namespace foveate {

constexpr float kTopExponent = 8, kTopWeight = 256;

// What a tile's weights stand for, in each of a thread's rows.
struct TileTerms {
  float largest[kThreadRows];  // The score that has kTopWeight.
  float units[kThreadRows];    // What a weight times a value is to be multiplied by.
  bool is_summed;              // If not, the rounded weights' own sum counts.
  float sums[kThreadRows];     // Of this thread's columns.
};

template <ForwardShape kShape>
class ByteWeights {
  static constexpr int kKeys = kShape.tile_keys, kGroups = kKeys / kGroupKeys;
  using Scores = Accumulator<kKeys>;
  using Scales = GroupScales[kGroups];

 public:
  using Tile = RegisterTile<E4M3Pair, kKeys / 2>;

  Accumulator<kKeys, int> products;

  FOVEATE_INLINE void begin_task(const ForwardParams& params, const auto& epilogue,
                                 const Task& task) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const RowPosition at = epilogue.position(task, row);
      queries_[row] = {};
      if (epilogue.places().is_real(at)) {
        queries_[row] = params.narrowed.query_terms[epilogue.places().result_row(at).number];
      }
    }
  }

  FOVEATE_INLINE static void mark_if_irregular(Step& step, const Scales& scales) {
    int signs = 0;
    FOVEATE_UNROLL for (int key = 0; key < kKeys; key += kShape.run_keys) {
      signs |= __float_as_int(scales[key / kGroupKeys].values[0]);
    }
    step.flags |= uniform(signs) >> 31 & Step::kIrregular;
  }

  // It leaves out the factors that are the same for a whole row. `modify` applies the score
  // function and the mask.
  FOVEATE_INLINE void make_scores(Scores& scores, const Scales& scales, float exponent_scale,
                                  Step step, auto modify) {
    const float code_scale = kCodesPerOctave * exponent_scale;
    if (kShape.shares_key_scale() &&
        !step.is(Step::kIrregular | Step::kStoredBits | Step::kEvaluateMask)) {
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        // Integers have a maximum of three, which floats lack.
        const float top = largest_in(products, row, [](int a, int b) { return max(a, b); });
        const float unit = queries_[row].scale * scales[0].keys[0];
        // A steeper slope would blur the offset, and the top has all the weight anyway.
        set_top(row, top, {unit, queries_[row].shift}, fminf(unit * code_scale, 1));
      }
      scores.for_each([&](float& score, int row, int slot) { score = products.at(row, slot); });
      return;
    }
    for_each_key(scales, &GroupScales::keys, [&](int row, int slot, float scale) {
      float& score = scores.at(row, slot) = products.at(row, slot) * scale;
      if (!kShape.plain_score) score = fmaf(score, queries_[row].scale, queries_[row].shift);
    });
    modify();
    float tops[kThreadRows];
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const float top = largest_in(scores, row, max_or_nan);
      const QueryTerms left = kShape.plain_score ? queries_[row] : QueryTerms{1, 0};
      const bool is_empty = top == -infinity();
      tops[row] = is_empty ? 0 : top;
      // With a slope of 0 or NaN, a masked pair's weight would be NaN.
      set_top(row, tops[row], left, fmaxf(left.scale * code_scale, 0x1p-120F));
      if (is_empty) largest_[row] = kLowestFloat;
    }
    constexpr float kFar = kCodesPerOctave * OnlineSoftmax::kFar;
    if (__any_sync(kAllLanes, fmaxf(fabsf(offsets_[0]), fabsf(offsets_[1])) > kFar)) {
      scores.for_each([&](float& score, int row, int) { score -= tops[row]; });
      offsets_[0] = offsets_[1] = kTopCode;
    }
  }

  // A byte of e4m3 is nearly its value's logarithm, so one multiplication and a rounding take the
  // exponential's place. That adds a quarter to the rounding's error, and halves the softmax's
  // time.
  FOVEATE_INLINE TileTerms weigh(Scores& scores, Tile& weights, const Scales& scales, Step step,
                                 auto drop) const {
    const float unit = scales[0].values[0];
    TileTerms terms{
        {largest_[0], largest_[1]}, {unit, unit}, kShape.drops || step.is(Step::kIrregular)};
    scores.for_each(
        [&](float& score, int row, int) { score = fmaf(score, slopes_[row], offsets_[row]); });
    if (terms.is_summed) {
      weigh_exactly(scores, scales, drop, terms);
      pack(scores, weights, pack_e4m3);
    } else {
      pack(scores, weights, pack_codes);
    }
    return terms;
  }

 private:
  static constexpr float kCodesPerOctave = 8;
  // That of kTopWeight is 120. Between powers of two, a byte's value lies above the exponential,
  // and by this much less they agree on average.
  static constexpr float kTopCode = 120 - 0.46F;

  // Over a row's slots and its quad.
  template <class T>
  FOVEATE_INLINE static T largest_in(Accumulator<kKeys, T>& tile, int row, auto larger) {
    constexpr int kHalf = Scores::kSlots / 2;
    T low = tile.at(row, 0), high = tile.at(row, kHalf);
    FOVEATE_UNROLL for (int slot = 1; slot < kHalf; ++slot) {
      low = larger(low, tile.at(row, slot)), high = larger(high, tile.at(row, kHalf + slot));
    }
    return reduce_lanes<kQuad>(larger(low, high), larger);
  }

  // `left` is what the row's scores still lack.
  FOVEATE_INLINE void set_top(int row, float top, QueryTerms left, float slope) {
    largest_[row] = fmaf(top, left.scale, left.shift);
    slopes_[row] = slope, offsets_[row] = fmaf(-top, slope, kTopCode);
  }

  // Calls `visit(row, slot, the key's scale)`.
  FOVEATE_INLINE static void for_each_key(const Scales& scales, auto which, auto visit) {
    FOVEATE_UNROLL for (int group = 0; group < kGroups; ++group) {
      const float4 four =
          reinterpret_cast<const float4*>(scales[group].*which)[threadIdx.x % kQuad];
      const float own[] = {four.x, four.y, four.z, four.w};
      FOVEATE_UNROLL for (int i = 0; i < 4 * kThreadRows; ++i) {
        visit(i / 4, 4 * group + i % 4, own[i % 4]);
      }
    }
  }

  FOVEATE_INLINE static void pack(Scores& from, Tile& to, auto pack_four) {
    FOVEATE_UNROLL for (int i = 0; i < kGroups * kThreadRows; ++i) {
      const auto at = [&](int slot) { return from.at(i % 2, i / 2 * 4 + slot); };
      to.steps[i / 4][i % 4] = pack_four(at(0), at(1), at(2), at(3));
    }
  }

  // For weights that are not what the row's sum takes: some are dropped, or they carry their
  // values' scales.
  FOVEATE_INLINE static void weigh_exactly(Scores& codes, const Scales& scales, auto drop,
                                           TileTerms& terms) {
    float tops[kThreadRows] = {0x1p-118F, 0x1p-118F};
    for_each_key(scales, &GroupScales::values, [&](int row, int slot, float scale) {
      float& weight = codes.at(row, slot);
      weight = approximate(
          op::Exp2{}, fmaf(weight, 1 / kCodesPerOctave, kTopExponent - kTopCode / kCodesPerOctave));
      terms.sums[row] += weight;
      weight = drop(row, slot) ? 0 : weight * fabsf(scale);
      tops[row] = fmaxf(tops[row], weight);
    });
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      terms.units[row] = max_lanes<kQuad>(tops[row]) / kTopWeight;
      tops[row] = __fdividef(1.F, terms.units[row]);
    }
    codes.scale_rows(tops);
  }

  QueryTerms queries_[kThreadRows] = {};
  // From `make_scores` to `weigh`. A weight's code is score * slope + offset.
  float largest_[kThreadRows], slopes_[kThreadRows], offsets_[kThreadRows];
};

}  // namespace foveate
