// One warp's matmuls, in squares of 16 x 16.
#pragma once

#include "kernels/hw/sm80_mma.cuh"
#include "kernels/tile/register_tile.cuh"

namespace foveate {

template <class Element>
struct Square {
  u32 pairs[4];

  // Adds this times the transpose of `right` to 8 of an accumulator's values.
  FOVEATE_INLINE void multiply_into(float* sums, const Square& right) const {
    mma<Element>(sums, pairs, right.pairs), mma<Element>(sums + 4, pairs, right.pairs + 2);
  }
};

// Two tf32 hold a float's precision, and three products of them that of its product.
template <>
struct Square<float> {
  u32 high[8], low[8];  // In an accumulator's order.

  FOVEATE_INLINE void set(int index, float value) {
    high[index] = round_to_tf32(value);
    // Of this, a tf32 lacks the last bit at most. It also carries a NaN.
    low[index] = bit_cast<u32>(value - bit_cast<float>(high[index]));
  }

  FOVEATE_INLINE void multiply_into(float* sums, const Square& right) const {
    FOVEATE_UNROLL for (int half = 0; half < 2; ++half) {
      // The tensor cores round toward zero, which would bias a long sum. So they make short ones.
      float part[4] = {};
      const auto add = [&](const u32* a, const u32* b) {
        FOVEATE_UNROLL for (int at = 0; at < 8; at += 4) {
          mma<float>(part, {a[at], a[at + 2], a[at + 1], a[at + 3]}, b + at + 2 * half);
        }
      };
      add(low, right.high), add(high, right.low), add(high, right.high);
      FOVEATE_UNROLL for (int i = 0; i < 4; ++i) sums[4 * half + i] += part[i];
    }
  }
};

// The squares of 16 columns of a warp's own rows.
template <class Element, int kColumns>
FOVEATE_INLINE Square<Element> square_of(const RegisterTile<Element, kColumns>& tile, int column) {
  Square<Element> square;
  if constexpr (kSame<Element, float>) {
    FOVEATE_UNROLL for (int i = 0; i < 8; ++i) square.set(i, tile.exact.values[column / 2 + i]);
  } else {
    FOVEATE_UNROLL for (int i = 0; i < 4; ++i) square.pairs[i] = tile.steps[column / 16][i];
  }
  return square;
}

struct Nothing {
  FOVEATE_INLINE void operator()(int) const {}
};

// For each of kStrips accumulators, adds `left(strip, depth)` times the transpose of
// `right(column, depth)`. The strips share their loads of the right side. `after(step)` follows
// each step of 16.
template <int kDepth, int kStrips, int kUnrolled, int kColumns, class Left, class Right,
          class After = Nothing>
FOVEATE_INLINE void add_products(Accumulator<kColumns>* sums, Left left, Right right,
                                 After after = {}) {
#pragma unroll kUnrolled
  for (int depth = 0; depth < kDepth; depth += 16) {
    decltype(left(0, 0)) lefts[kStrips];
    FOVEATE_UNROLL for (int strip = 0; strip < kStrips; ++strip) lefts[strip] = left(strip, depth);
    FOVEATE_UNROLL for (int column = 0; column < kColumns; column += 16) {
      const auto square = right(column, depth);
      FOVEATE_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
        lefts[strip].multiply_into(sums[strip].values + column / 2, square);
      }
    }
    after(depth / 16);
  }
}

// sums += a[first_row...] b^T, over kDepth of their columns.
template <int kDepth, int kStrips = 1, class A, class B, int kColumns>
FOVEATE_INLINE void add_times_transposed(Accumulator<kColumns>* sums, const A& a, int first_row,
                                         const B& b, int first_column = 0) {
  constexpr bool kShuffles = requires { a.shuffled_square(0, 0), b.shuffled_square(0, 0); };
  add_products<kDepth, kStrips, A::kStepsUnrolled>(
      sums,
      [&](int strip, int depth) {
        const int row = first_row + 16 * strip;
        if constexpr (kShuffles) return a.shuffled_square(row, first_column + depth);
        return a.template square<false, false>(row, first_column + depth);
      },
      [&](int row, int depth) {
        if constexpr (kShuffles) return b.shuffled_square(row, first_column + depth);
        return b.template square<true, false>(row, first_column + depth);
      });
}

// The same, from zeros.
template <int kDepth, int kStrips = 1, class A, class B, int kColumns>
FOVEATE_INLINE void times_transposed(Accumulator<kColumns>* sums, const A& a, int first_row,
                                     const B& b, int first_column = 0) {
  FOVEATE_UNROLL for (int strip = 0; strip < kStrips; ++strip) sums[strip].clear();
  add_times_transposed<kDepth, kStrips>(sums, a, first_row, b, first_column);
}

// sums += a b[..., first_column...]
template <int kStrips = 1, class Element, int kDepth, int kColumns, class B>
FOVEATE_INLINE void add_times(Accumulator<kColumns>* sums, const RegisterTile<Element, kDepth>* a,
                              const B& b, int first_column) {
  add_products<kDepth, kStrips, kDepth / 16>(
      sums, [&](int strip, int depth) { return square_of(a[strip], depth); },
      [&](int column, int depth) {
        return b.template square<true, true>(depth, first_column + column);
      });
}

// sums += a[a_row...] b[..., b_column...]
template <int kStrips, class A, class B, int kColumns>
FOVEATE_INLINE void add_times(Accumulator<kColumns>* sums, const A& a, int a_row, const B& b,
                              int b_column, auto after) {
  add_products<A::kWidth, kStrips, A::kStepsUnrolled>(
      sums,
      [&](int strip, int depth) {
        return a.template square<false, false>(a_row + 16 * strip, depth);
      },
      [&](int column, int depth) {
        return b.template square<true, true>(depth, b_column + column);
      },
      after);
}

// sums += a[..., a_column...]^T b[..., b_column...], over kDepth rows. Past b's last columns, those
// repeat.
template <int kDepth, int kStrips = 1, class A, class B, int kColumns>
FOVEATE_INLINE void add_transposed_times(Accumulator<kColumns>* sums, const A& a, int a_column,
                                         const B& b, int b_column) {
  add_products<kDepth, kStrips, B::kStepsUnrolled>(
      sums,
      [&](int strip, int depth) {
        return a.template square<false, true>(depth, a_column + 16 * strip);
      },
      [&](int column, int depth) {
        const int own = b_column + column;
        return b.template square<true, true>(
            depth, B::kWidth % kColumns == 0 ? own : min(own, B::kWidth - 16));
      });
}

}  // namespace foveate
