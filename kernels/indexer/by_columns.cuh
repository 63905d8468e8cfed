// Scores of lists with many heads. Keys are a matmul's rows and heads its columns, so that most of
// the sum over heads stays in one thread.
#pragma once

#include "kernels/indexer/tasks.cuh"

namespace foveate::instance {

// From the products of a warp's 16 keys with one warpgroup's queries to their scores.
class ColumnSums {
 public:
  static constexpr int kQueries = kShape.group_lists();

  // Of 64, the key whose scores this thread writes.
  FOVEATE_INLINE static int own_key() {
    return threadIdx.x / kWarpSize % 4 * kWarpRows + row_in_warp(threadIdx.x % 2);
  }

  FOVEATE_INLINE ColumnSums(const IndexerParams& params, const IndexTask& task, int warpgroup)
      : params_(params),
        to_(params.scores.row(task.tile, warpgroup * kQueries + own_query()) + own_key()),
        queries_(task.lists - warpgroup * kQueries) {
    queries_ = min(queries_, kQueries);
    const auto [batch, group, first_query] = task.first;
    FOVEATE_UNROLL for (int slot = 0; slot < Products::kSlots; ++slot) {
      const int query = slot / kSlotsPerQuery, head = column_in_tile(slot % kSlotsPerQuery);
      terms_[slot] = term_of(params, {batch, group, first_query + warpgroup * kQueries + query},
                             head, query < queries_ && head < params.heads);
    }
  }

  // `scale` is that of the thread's own key, or kAbsent.
  FOVEATE_INLINE void write(Products& products, u32 first_key, float scale) const {
    FOVEATE_UNROLL for (int query = 0; query < kQueries; query += 2) {
      const float score = score_of_lane(products, query) * scale;
      if (query + own_query() >= queries_) continue;
      to_[query * params_.scores.stride + first_key] =
          bit_cast<u32>(scale) == kAbsent ? scale : score;
    }
  }

 private:
  static constexpr int kSlotsPerQuery = greater(kShape.heads / kQuad, 1);

  FOVEATE_INLINE static int own_query() { return threadIdx.x / 2 % 2; }

  // Each lane of a quad ends up with one of the four scores of its two keys for two queries.
  FOVEATE_INLINE float score_of_lane(Products& products, int first_query) const {
    float sums[2][kThreadRows] = {};
    products.for_each([&](float product, int row, int slot) {
      const int query = slot / kSlotsPerQuery - first_query;
      if (query != 0 && query != 1) return;
      const bool spare = kShape.spare_heads > 0 &&
                         column_in_tile(slot % kSlotsPerQuery) >= kShape.heads - kShape.spare_heads;
      sums[query][row] = add_head(params_, sums[query][row], spare ? 0 : product, terms_[slot]);
    });
    return halve(halve(sums[0][0], sums[0][1], 1), halve(sums[1][0], sums[1][1], 1), 2);
  }

  const IndexerParams& params_;
  float* to_;
  int queries_;
  float terms_[Products::kSlots];
};

}  // namespace foveate::instance
