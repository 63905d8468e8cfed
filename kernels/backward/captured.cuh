// Adds a thread's shares to the gradients of captured tensors.
#pragma once

#include "kernels/backward/diagonal_sums.cuh"
#include "kernels/tile/shared_sums.cuh"
#include "kernels/tile/user_functions.cuh"

namespace foveate {

// Shares for the same entry as the one before are summed here first. So a scalar, or a value for
// each head or row, costs one atomic addition per task. A relative bias costs one per diagonal.
template <class Score, int kColumns, bool kExact, bool kLeavesBias>
struct CapturedShares {
  static constexpr int kReads = Score::kReads;
  static constexpr bool kNone = kReads == (kLeavesBias ? 1 : 0);
  using Diagonals = DiagonalSums<kColumns>[kReads + 1];  // Of one step.

  CapturedShare pending[kThreadRows][kReads + 1];

  FOVEATE_INLINE void clear() {
    for_each([](CapturedShare& share) { share = {0, 0}; });
  }

  FOVEATE_INLINE void add(const SharedSums& to, Diagonals& diagonals, int row, int slot,
                          float d_score, const Derived<kReads>& derived) {
    FOVEATE_UNROLL for (int read = 0; read < kReads; ++read) {
      if constexpr (kLeavesBias) {
        if (read == Score::kPairRead) continue;
      }
      const float amount = d_score == 0 ? 0 : d_score * derived.reads[read].amount;
      if (is_diagonal(read)) {
        diagonals[read].add(row, slot, amount);
      } else {
        merge(to, pending[row][read], {amount, derived.reads[read].offset});
      }
    }
  }

  FOVEATE_INLINE void end_step(const SharedSums& to, Diagonals& diagonals, const Score& score,
                               const OnRows<Score>& on, int first_key) {
    FOVEATE_UNROLL for (int read = 0; read < kReads; ++read) {
      if (!is_diagonal(read)) continue;
      diagonals[read].collect([&](int column, float sum) {
        const auto derived = on.evaluate(score, 0, Key<kColumns>{first_key, column}, 0);
        merge(to, pending[0][read], {sum, derived.reads[read].offset});
      });
    }
  }

  FOVEATE_INLINE void flush(const SharedSums& to) {
    for_each([&](CapturedShare& share) { send(to, share); });
  }

 private:
  static constexpr bool is_diagonal(int read) {
    return read < 32 && (Score::kDiagonalReads >> read & 1) != 0;
  }

  template <class Visit>
  FOVEATE_INLINE void for_each(Visit visit) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      FOVEATE_UNROLL for (int read = 0; read < kReads; ++read) visit(pending[row][read]);
    }
  }

  FOVEATE_INLINE static void merge(const SharedSums& to, CapturedShare& into, CapturedShare share) {
    if (into.offset != share.offset) send(to, into);
    into = {into.amount + share.amount, share.offset};
  }

  FOVEATE_INLINE static void send(const SharedSums& to, CapturedShare& share) {
    add_to<kExact>(to, share.offset, share.amount);
    share.amount = 0;
  }
};

// In their place, in the launch that sums one tile of a pair read's gradient over its members.
template <class Score, int kColumns, bool kExact>
struct BiasSums {
  static constexpr bool kNone = false;
  struct Diagonals {};

  Accumulator<kColumns> sums;

  FOVEATE_INLINE void clear() { sums.clear(); }
  FOVEATE_INLINE void add(const SharedSums&, Diagonals&, int row, int slot, float d_score,
                          const auto& derived) {
    if (d_score != 0) sums.at(row, slot) += d_score * derived.reads[Score::kPairRead].amount;
  }
  FOVEATE_INLINE void end_step(const auto&...) {}

  FOVEATE_INLINE void flush(const SharedSums& to, const Score& score, const OnRows<Score>& on,
                            const auto& columns) {
    sums.for_each([&](float sum, int row, int slot) {
      const auto derived = on.evaluate(score, row, columns.key(slot), 0);
      add_to<kExact>(to, derived.reads[Score::kPairRead].offset, sum);
    });
    clear();
  }
};

}  // namespace foveate
