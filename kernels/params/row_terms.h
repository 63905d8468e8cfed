// What the backward pass must know of each row before it starts.
//
// The forward pass's results give that almost for free, but they are rounded, and for two kinds of
// row too coarsely. In a far row, lse is so large that the weights would not sum to 1. In a row
// whose output is much like its neighbour's, the values share a large part, and the output's
// rounding would drown what they do not share. Such rows are doubtful, and get a pass of their own
// that sums their weights again.
#pragma once

#include "kernels/expr/ops.h"
#include "kernels/params/sinks.h"

namespace foveate {

// Up to here, the rounding of lse changes a weight by 2^-16 at most.
FOVEATE_INLINE bool is_far(float lse) {
  return lse != -infinity() && op::apply(op::Abs{}, lse) > 256;
}

FOVEATE_INLINE i64 neighbour_of(i64 query, i64 queries) {
  return (query ^ 1) < queries ? query ^ 1 : greater<i64>(query - 1, 0);
}

// Sums over the columns of a row's output.
struct OutputSums {
  float dot = 0, size = 0, distance = 0;

  FOVEATE_INLINE static OutputSums of(float out, float d_out, float neighbour) {
    return {out * d_out, out * out, (out - neighbour) * (out - neighbour)};
  }
  // Below this ratio of the norms, the query's gradient is about as exact as plain PyTorch's. An
  // output in fp32 has bits to spare. Beside zeros, as a row without keys has, nothing shows that
  // the values differ.
  FOVEATE_INLINE bool is_like_neighbour(int element_bytes) const {
    return element_bytes == 2 && (size > 4 * 4 * distance || (size > 0 && size == distance));
  }
  // For two keys in the outputs' place. After a forward pass in 8 bits, every output is too coarse
  // for keys that share this much.
  FOVEATE_INLINE bool share_much() const { return size > 2 * distance; }
};

// Rows with an output vote, since a few are alike by chance wherever they have few keys. A vote
// holds for the groups on both sides too, into which the ends of a run of alike rows may reach.
constexpr int kVotingRows = 32;
FOVEATE_INLINE bool are_mostly_alike(int alike, int rows) { return alike > 0 && 4 * alike >= rows; }

// Sums over a row's keys, where a weight is exp(factor * (score - top)).
struct RowSums {
  float top = kLowestFloat, weights = 0;
  float weighted = 0;  // Of the weights times their gradients.

  FOVEATE_INLINE RowSums joined(RowSums other, float factor) const {
    if (weights == 0) return other;
    const float both = greater(top, other.top);
    const float own = op::apply(op::Exp{}, (top - both) * factor),
                theirs = op::apply(op::Exp{}, (other.top - both) * factor);
    return {both, weights * own + other.weights * theirs, weighted * own + other.weighted * theirs};
  }
};

// A weight is exp(factor * (score - shift) - lse - sunk), and its score's gradient is
// weight * (weight's gradient - delta).
struct RowTerms {
  float lse = infinity(), delta = 0;
  float sunk = 0;   // What the sink takes.
  float shift = 0;  // In far rows alone.
};

// The forward pass's statistics and their gradients, contiguous [batch][head][query].
struct RowInputs {
  const float* lse;
  const float* d_lse;  // This and `d_sinks` may be null.
  float* d_sinks;      // Each row's share.
  Sinks sinks;

  // `dot` is the row's output times its gradient.
  FOVEATE_INLINE RowTerms terms(i64 row, int head, float dot) const {
    if (lse[row] == -infinity()) return without_weights(row);
    return with_sink(row, {lse[row], dot}, gap_to_sink(head, 0, lse[row]));
  }

  FOVEATE_INLINE RowTerms terms(i64 row, int head, RowSums sums, float factor) const {
    if (sums.weights == 0) return without_weights(row);
    const float top = sums.top * factor, above = op::apply(op::Log{}, sums.weights);
    const float gap = gap_to_sink(head, top, above);
    const float dot = sums.weighted / sums.weights * op::apply(op::Sigmoid{}, -gap);
    return with_sink(
        row, is_far(lse[row]) ? RowTerms{above, dot, 0, sums.top} : RowTerms{top + above, dot},
        gap);
  }

 private:
  FOVEATE_INLINE RowTerms without_weights(i64 row) const {
    if (d_sinks != nullptr) d_sinks[row] = 0;
    return {};
  }

  FOVEATE_INLINE float gap_to_sink(int head, float top, float above) const {
    return sinks.given() ? sinks.of(head) - top - above : -infinity();
  }

  FOVEATE_INLINE RowTerms with_sink(i64 row, RowTerms terms, float gap) const {
    if (d_sinks != nullptr) d_sinks[row] = -terms.delta * op::apply(op::Sigmoid{}, gap);
    if (sinks.given()) {
      terms.sunk = greater(gap, 0.F) +
                   op::apply(op::Log1p{}, op::apply(op::Exp{}, -op::apply(op::Abs{}, gap)));
    }
    const float pull = d_lse == nullptr ? 0 : d_lse[row];
    if (pull == 0) return terms;
    // The caller's lse leaves the sink out, so it follows weights that are larger by exp(sunk).
    // That must not overflow, and weights of exp(-40) are as good as none.
    terms.sunk = lesser(terms.sunk, 40.F);
    terms.delta -= pull * op::apply(op::Exp{}, terms.sunk);
    return terms;
  }
};

}  // namespace foveate
