// The table of the rows' terms, which every backward pass on the main loops starts with.
#pragma once

#include "src/cuda/queue.h"

namespace foveate::cuda {

// Three terms for each row, then the doubts, and then a byte for each vote.
class TermsLayout {
 public:
  TermsLayout() = default;
  TermsLayout(i64 streams, i64 queries, Bundles bundles = {1, 1})
      : padded_queries_(round_up<i64>(std::max<i64>(queries, 1), kVotingRows) + kPaddingRows),
        padded_rows_(padded_queries_ * bundles.rows),
        rows_(streams * padded_rows_) {}

  i64 words() const { return 3 * rows_ + 1 + ceil_div<i64>(rows_ / kVotingRows, 4); }

  RowTermsTable begin(const Queue& queue, float* table) const {
    u32* doubts = queue.zero(reinterpret_cast<u32*>(table + 3 * rows_), 1);
    return {table,  table + rows_,   table + 2 * rows_, reinterpret_cast<u8*>(doubts + 1),
            doubts, padded_queries_, padded_rows_};
  }

 private:
  i64 padded_queries_ = 0, padded_rows_ = 0, rows_ = 0;
};

inline void launch_row_terms(const Queue& queue, const BackwardModule& sums,
                             const RowTermsParams& params) {
  const i64 groups = i64{params.batches} * params.heads * params.terms.voting_groups();
  queue.stream.launch(sums.row_terms, ceil_div<i64>(groups, kHelperWarps), &params);
}

}  // namespace foveate::cuda
