// Runs the generated mask and score functors over a thread's part of a tile.
#pragma once

#include "kernels/tile/columns.cuh"

namespace foveate {

struct RowPosition {
  int batch, head, query;
};

// A functor with its hoisted values for a thread's two rows. Unless kPacked, they are of one head.
template <class Functor, bool kPacked = false>
struct OnRows {
  RowPosition positions[kThreadRows];
  typename Functor::template Row<Plain> hoisted[kThreadRows];

  template <class PositionOf>
  FOVEATE_INLINE static OnRows at(const Functor& functor, PositionOf position_of) {
    OnRows on;
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const RowPosition at = on.positions[row] = position_of(row);
      on.hoisted[row] = functor.row(at.batch, at.head, at.query);
    }
    return on;
  }

  // The compiler merges the two rows' columns unless they are of different heads.
  template <int kTile>
  FOVEATE_INLINE auto evaluate(const Functor& functor, int row, Key<kTile> key, float score,
                               auto... entry) const {
    // Said this way, the compiler sees that the rows meet the same distances, and does half the
    // work.
    if constexpr (Functor::kRelative && !kPacked) key.offset -= 8 * row, row = 0;
    const RowPosition at = positions[row];
    return functor.element(hoisted[row], functor.column(at.batch, at.head, key), score, entry...);
  }
};

// One bit for each of a thread's scores. It needs no scores, so it can be made while they are.
template <int kColumns>
struct KeptBits {
  static constexpr int kSlots = Accumulator<kColumns>::kSlots;
  using Bits = SlotBits<kColumns>;
  Bits rows[kThreadRows];

  template <class Mask>
  FOVEATE_INLINE void evaluate(const Mask& mask, const auto& on, const auto& columns, int keys) {
    rows[0] = rows[1] = 0;
    // All slots at once would need more registers than the widest tiles leave.
    constexpr int kAtOnce = Mask::kUnroll ? kSlots / 2 : 2;
#pragma unroll 1
    for (int first = 0; first < kSlots; first += kAtOnce) {
      u32 some[kThreadRows] = {};
      FOVEATE_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const auto key = columns.key(i, first);
        FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
          if (on.evaluate(mask, row, key, 0)) some[row] |= 1U << i;
        }
      }
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        rows[row] |= Bits{some[row]} << first;
      }
    }
    const Bits real = columns.real_slots(keys);
    FOVEATE_UNROLL for (Bits& bits : rows) {
      bits &= real;
      if constexpr (kSlots <= 32) asm volatile("" : "+r"(bits));
    }
  }

  // No bits are stored for wider tiles.
  FOVEATE_INLINE void load(const u32* tile, int thread) {
    if constexpr (kSlots <= 32) {
      asm volatile("ld.global.v2.b32 {%0, %1}, [%2];"
                   : "=r"(rows[0]), "=r"(rows[1])
                   : "l"(tile + thread * kThreadRows));
    }
  }

  FOVEATE_INLINE bool has(int row, int slot) const { return (rows[row] & Bits{1} << slot) != 0; }

  FOVEATE_INLINE void apply(Accumulator<kColumns>& scores) const {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      FOVEATE_UNROLL for (int slot = 0; slot < kSlots; ++slot) {
        if (!has(row, slot)) scores.at(row, slot) = -infinity();
      }
    }
  }
};

// Calls `visit(a's entry, b's entry, row, slot)`, which may change both.
template <bool kUnroll, int kColumns, class Visit>
FOVEATE_INLINE void update_pairs(Accumulator<kColumns>& a, Accumulator<kColumns>& b, Visit visit) {
  if constexpr (kUnroll) {
    a.for_each([&](float& value, int row, int slot) { visit(value, b.at(row, slot), row, slot); });
  } else {
    // A loop cannot index registers. For a long function the trip through local memory costs
    // little, and 64 copies of it would take long to compile.
    float2 staged[Accumulator<kColumns>::kSlots][kThreadRows];
    a.for_each(
        [&](float value, int row, int slot) { staged[slot][row] = {value, b.at(row, slot)}; });
#pragma unroll 1
    for (int slot = 0; slot < Accumulator<kColumns>::kSlots; ++slot) {
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        visit(staged[slot][row].x, staged[slot][row].y, row, slot);
      }
    }
    a.for_each([&](float& value, int row, int slot) {
      b.at(row, slot) = staged[slot][row].y;
      value = staged[slot][row].x;
    });
  }
}

struct NoBias {};

// The same, with what the function makes of a's entry as one more argument. `bias` may hold the
// entries of its pair read.
template <class Score, int kColumns, class Bias, class Visit>
FOVEATE_INLINE void visit_scores(Accumulator<kColumns>& a, Accumulator<kColumns>& b,
                                 const Score& score, const auto& on, const auto& columns,
                                 const Bias& bias, Visit visit) {
  const auto one = [&](float& value, float& other, int row, int slot, auto... entry) {
    visit(value, other, row, slot, on.evaluate(score, row, columns.key(slot), value, entry...));
  };
  if constexpr (kSame<Bias, NoBias>) {
    update_pairs<Score::kUnroll>(a, b, one);
  } else {
    bias.for_each([&](float entry, int row, int slot) {
      one(a.at(row, slot), b.at(row, slot), row, slot, entry);
    });
  }
}

template <class Score, int kColumns, class Bias = NoBias>
FOVEATE_INLINE void modify_scores(Accumulator<kColumns>& scores, const Score& score, const auto& on,
                                  const auto& columns, const Bias& bias = {}) {
  visit_scores(scores, scores, score, on, columns, bias,
               [](float& value, float&, int, int, auto result) { value = score_in(result); });
}

}  // namespace foveate
