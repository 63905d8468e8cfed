// Runs the generated mask and score functors over a thread's part of a tile.
#pragma once

#include "kernels/expr/functor.cuh"
#include "kernels/tile/register_tile.cuh"

namespace foveate {

struct RowPosition {
  int batch, head, query;
};

// A functor with its hoisted values for a thread's two rows.
template <class Functor>
struct OnRows {
  RowPosition positions[kThreadRows];
  typename Functor::template Row<Plain> hoisted[kThreadRows];

  FOVEATE_INLINE void move_to(const Functor& functor, int row, RowPosition at) {
    positions[row] = at;
    hoisted[row] = functor.row(at.batch, at.head, at.query);
  }

  // The compiler merges the two rows' columns unless they are of different heads.
  template <int kTile>
  FOVEATE_INLINE auto evaluate(const Functor& functor, int row, Key<kTile> key, float score) const {
    const RowPosition at = positions[row];
    return functor.element(hoisted[row], functor.column(at.batch, at.head, key), score);
  }
};

// One bit for each of a thread's scores. It needs no scores, so it can be made while they are.
template <int kColumns>
struct KeptBits {
  static constexpr int kSlots = Accumulator<kColumns>::kSlots;
  static_assert(kSlots <= 32);
  u32 rows[kThreadRows];

  template <class Mask>
  FOVEATE_INLINE void evaluate(const Mask& mask, const OnRows<Mask>& on, int first_key, int keys) {
    rows[0] = rows[1] = 0;
    // All slots at once would need more registers than the widest tiles leave.
    constexpr int kAtOnce = Mask::kUnroll ? kSlots / 2 : 2;
#pragma unroll 1
    for (int first = 0; first < kSlots; first += kAtOnce) {
      u32 some[kThreadRows] = {};
      FOVEATE_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const Key<kColumns> key{first_key, first * kQuad + column_in_tile(i)};
        FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
          if (on.evaluate(mask, row, key, 0)) some[row] |= 1U << i;
        }
      }
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) rows[row] |= some[row] << first;
    }
    const u32 real = lowest_bits(slots_before(min(keys - first_key, kColumns)));
    FOVEATE_UNROLL for (u32& bits : rows) {
      bits &= real;
      asm volatile("" : "+r"(bits));
    }
  }

  FOVEATE_INLINE void load(const u32* tile, int thread) {
    asm volatile("ld.global.v2.b32 {%0, %1}, [%2];"
                 : "=r"(rows[0]), "=r"(rows[1])
                 : "l"(tile + thread * kThreadRows));
  }

  FOVEATE_INLINE void apply(Accumulator<kColumns>& scores) const {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      FOVEATE_UNROLL for (int slot = 0; slot < kSlots; ++slot) {
        if ((rows[row] & 1U << slot) == 0) scores.at(row, slot) = -infinity();
      }
    }
  }
};

template <class Score, int kColumns>
FOVEATE_INLINE void modify_scores(Accumulator<kColumns>& scores, const Score& score,
                                  const OnRows<Score>& on, int first_key) {
  const auto modified = [&](float value, int row, int slot) {
    return on.evaluate(score, row, Key<kColumns>{first_key, column_in_tile(slot)}, value);
  };
  if constexpr (Score::kUnroll) {
    scores.for_each([&](float& value, int row, int slot) { value = modified(value, row, slot); });
  } else {
    // A loop cannot index registers. For a long function the trip through local memory costs
    // little, and 64 copies of it would take long to compile.
    float staged[Accumulator<kColumns>::kSlots][kThreadRows];
    scores.for_each([&](float value, int row, int slot) { staged[slot][row] = value; });
#pragma unroll 1
    for (int slot = 0; slot < Accumulator<kColumns>::kSlots; ++slot) {
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        staged[slot][row] = modified(staged[slot][row], row, slot);
      }
    }
    scores.for_each([&](float& value, int row, int slot) { value = staged[slot][row]; });
  }
}

}  // namespace foveate
