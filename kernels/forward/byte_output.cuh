// P V in e4m3. The tensor cores keep only 14 bits of such a sum, so each tile's output starts from
// zero, and is added to the task's in fp32. They also sum the weights, as they were rounded.
#pragma once

#include "kernels/forward/byte_weights.cuh"
#include "kernels/tile/matmul.cuh"
#include "kernels/tile/turned_tile.cuh"

namespace foveate {

// Each lane of a quad gets the row's sum times this, since it is to hold only its share.
struct Quarters : TurnedTile<2 * kGroupKeys, 8> {
  // All threads call this.
  FOVEATE_INLINE void init() {
    constexpr u32 kFourQuarters = 0x28282828;
    if (threadIdx.x < sizeof groups / 4)
      reinterpret_cast<u32*>(groups)[threadIdx.x] = kFourQuarters;
  }
};

template <ForwardShape kShape>
class ByteOutput {
  static constexpr int kKeys = kShape.tile_keys, kColumns = kShape.value_size;
  using Output = Accumulator<kColumns>;
  using Weights = typename ByteWeights<kShape>::Tile;
  using Values = TurnedTile<kKeys, kColumns>;

 public:
  // `never` is false, but the compiler must not know. See `make`.
  FOVEATE_INLINE ByteOutput(const Quarters& quarters, bool never)
      : quarters_(quarters), never_(never) {}

  // Beside Q K^T, the tile's output needs registers of its own.
  FOVEATE_INLINE void start(const Weights& weights, const Values& values) {
    start(last_, weights, values.from_column(0), true, false);
  }
  FOVEATE_INLINE void await() { await_matmul<0>(last_), sums_.pin(); }
  FOVEATE_INLINE void add_to(Output& out, OnlineSoftmax& softmax) {
    add(out, 0, last_), add_sums(softmax);
  }

  // All three at once, in the registers of the scores, for a slab or two at a time. Each matmul
  // seems to add to those. Told that it overwrites them, ptxas would give it others, and spill.
  FOVEATE_INLINE void make(Output& out, OnlineSoftmax& softmax, const Weights& weights,
                           const Values& values, Accumulator<kKeys>& scores,
                           Accumulator<kKeys, int>& products) {
    constexpr int kAtOnce = kKeys >= 2 * kSlabColumns ? 2 : 1, kEach = kSlabColumns / 2;
    constexpr int kSlabs = ceil_div(kColumns, kSlabColumns);
    Accumulator<kSlabColumns> slabs[kAtOnce];
    const auto start_slab = [&](int slab) {
      start(slabs[slab % kAtOnce], weights, values.from_column(slab * kSlabColumns),
            slab + 1 == kSlabs, never_);
    };
    FOVEATE_UNROLL for (int i = 0; i < kAtOnce * kEach; ++i) {
      slabs[i / kEach].values[i % kEach] = scores.values[i];
    }
    FOVEATE_UNROLL for (int slab = 0; slab < lesser(kAtOnce, kSlabs); ++slab) start_slab(slab);
    FOVEATE_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      auto& done = slabs[slab % kAtOnce];
      slab + 1 < kSlabs ? await_matmul<kAtOnce - 1>(done) : await_matmul<0>(done);
      add(out, slab * kSlabColumns, done);
      if (slab + kAtOnce < kSlabs) start_slab(slab + kAtOnce);
    }
    sums_.pin(), add_sums(softmax);
    FOVEATE_UNROLL for (int i = 0; i < kKeys / 2; ++i) {
      products.values[i] = __float_as_int(i < kAtOnce * kEach ? slabs[i / kEach].values[i % kEach]
                                                              : scores.values[i]);
    }
  }

  // Takes the terms of the next weights, once the last ones' output is added. Unless `exact`, a
  // row's maximum stays until it is far below. In a task's `first` step, `end_task` takes what the
  // one before has left.
  FOVEATE_INLINE void follow(const TileTerms& tile, Output& out, OnlineSoftmax& softmax,
                             float exponent_scale, bool exact, bool first, auto end_task) {
    constexpr float kLeeway = 16;
    const auto above = [&](int row) {
      return (tile.largest[row] - softmax.maximum[row]) * exponent_scale;
    };
    const auto rises = [&](int row) { return above(row) > (exact ? 0 : kLeeway); };
    const auto set_factors = [&](int row) {
      shares_[row] = approximate(op::Exp2{}, above(row) - kTopExponent);
      factors_[row] = shares_[row] * tile.units[row];
    };
    set_factors(0), set_factors(1);
    // One branch serves all that is rare.
    if (!(__any_sync(kAllLanes, rises(0) | rises(1)) | first | tile.is_summed)) return;
    if (first) end_task(), softmax.reset();
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      softmax.move_maximum(row, rises(row) ? tile.largest[row] : softmax.maximum[row],
                           exponent_scale);
      set_factors(row);
      if (tile.is_summed) softmax.sum[row] += tile.sums[row] * shares_[row], shares_[row] = 0;
    }
    if (first) {
      out.for_each([&](float& sum, int, int) { sum = never_ ? sum : 0; });  // So it stays in place.
    } else {
      out.scale_rows(softmax.rescale);
    }
  }

 private:
  FOVEATE_INLINE void start(auto& part, const Weights& weights, auto values, bool with_sums,
                            bool accumulate) {
    part.pin();
    if (with_sums) sums_.pin();
    wgmma_fence();
    FOVEATE_UNROLL for (int step = 0; step < Weights::kSteps; ++step) {
      wgmma<E4M3Pair, false, false>(part.values, weights.step(step), values.step(step),
                                    accumulate || step > 0);
    }
    FOVEATE_UNROLL for (int step = 0; step < Weights::kSteps; ++step) {
      if (!with_sums) continue;
      wgmma<E4M3Pair, false, false>(sums_.values, weights.step(step),
                                    quarters_.from_column(0).step(0), step > 0);
    }
    wgmma_commit();
  }

  template <int kWidth>
  FOVEATE_INLINE void add(Output& out, int first_column, const Accumulator<kWidth>& part) const {
    FOVEATE_UNROLL for (int i = 0; i < kWidth / 2; ++i) {
      if (first_column + 2 * i >= kColumns) continue;  // The last slab has read past the tile.
      float& sum = out.values[first_column / 2 + i];
      sum = fmaf(part.values[i], factors_[i / 2 % 2], sum);
    }
  }
  FOVEATE_INLINE void add_sums(OnlineSoftmax& softmax) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      softmax.sum[row] = fmaf(sums_.at(row, 0), shares_[row], softmax.sum[row]);
    }
  }

  const Quarters& quarters_;
  bool never_;
  Output last_;
  Accumulator<8> sums_;
  // For the output and the sums of the weights that were made last.
  float factors_[kThreadRows] = {}, shares_[kThreadRows] = {};
};

// The two, where the loop runs in 8 bits.
template <ForwardShape kShape, bool = kShape.eight_bits>
struct EightBits {
  FOVEATE_INLINE EightBits(const auto&, bool) {}
  FOVEATE_INLINE static auto& products_or(auto& scores) { return scores; }
};
template <ForwardShape kShape>
struct EightBits<kShape, true> {
  ByteWeights<kShape> weights;
  ByteOutput<kShape> output;

  FOVEATE_INLINE EightBits(const auto& storage, bool never) : output(storage.quarters, never) {}
  FOVEATE_INLINE auto& products_or(auto&) { return weights.products; }
};

}  // namespace foveate
