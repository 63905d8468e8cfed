// Scores of lists with few heads, and of blocks. Heads are a matmul's rows and keys its columns, so
// that most of a block stays in one thread.
//
// A thread's two rows are two heads of one list, and its other heads lie in the next quads. With
// one head to a list, they are two lists.
#pragma once

#include "kernels/indexer/tasks.cuh"

namespace foveate::instance {

// From the products of a strip of 64 rows with a stage's keys to their blocks' scores.
class RowSums {
 public:
  static constexpr int kStripRows = 64;

  // Null for a row that holds no head.
  template <class Stored>
  FOVEATE_INLINE static const Stored* source_of(const IndexerParams& params, const IndexTask& task,
                                                int row) {
    if (list_of(row) >= task.lists || head_of(row) >= params.heads) return nullptr;
    const ListPlace list = params.scores.after(task.first, list_of(row));
    return params.query_rows.row<Stored>(list.batch, list.query,
                                         list.group * params.heads + head_of(row));
  }

  FOVEATE_INLINE RowSums(const IndexerParams& params, const IndexTask& task, int strip)
      : params_(params) {
    FOVEATE_UNROLL for (int own = 0; own < kThreadRows; ++own) {
      const int row =
          strip * kStripRows + threadIdx.x / kWarpSize % 4 * kWarpRows + row_in_warp(own);
      const bool real = list_of(row) < task.lists;
      const ListPlace list = params.scores.after(task.first, real ? list_of(row) : 0);
      terms_[own] = term_of(params, list, head_of(row), real && head_of(row) < params.heads);
      if (own >= kLists) continue;
      to_[own] = real ? params.scores.row(task.tile, list_of(row)) : nullptr;
      if constexpr (kShape.block_size > 1)
        spans_[own] = params.candidates.of(list.batch, list.query);
    }
  }

  // `scale_at(column)` gives a key's scale.
  FOVEATE_INLINE void write(Products& products, u32 first_key, auto scale_at) const {
    const int first_column = threadIdx.x / kQuad % kQuads * kQuadKeys;
    FOVEATE_UNROLL for (int list = 0; list < kLists; ++list) {
      float scores[Products::kSlots];
      sum_heads(products, list, scores);
      if constexpr (kShape.scaled) {
        FOVEATE_UNROLL for (int slot = 0; slot < kOwnSlots; ++slot) {
          scores[slot] *= scale_at(first_column + column_in_tile(slot));
        }
      }
      if constexpr (kShape.block_size > 1) {
        write_blocks(scores, list, first_key + first_column);
      } else if (to_[list] != nullptr) {
        float* to = to_[list] + first_key + first_column + column_in_tile(0);
        FOVEATE_UNROLL for (int slot = 0; slot < kOwnSlots; slot += 2) {
          store_pair(to + slot * kQuad, scores[slot], scores[slot + 1]);
        }
      }
    }
  }

 private:
  static constexpr int kLists = kShape.heads == 1 ? 2 : 1;  // Of a thread.
  // The quads of one list. After the sum over heads, each has a stretch of the keys.
  static constexpr int kQuads = lesser(greater(kShape.heads / 2, 1), 8);
  static constexpr int kQuadKeys = kStageKeys / kQuads, kOwnSlots = kQuadKeys / kQuad;

  FOVEATE_INLINE static int list_of(int row) {
    return kShape.heads == 1 ? row : (row / kWarpRows * 8 + row % 8) / kQuads;
  }
  FOVEATE_INLINE static int head_of(int row) {
    return kShape.heads == 1 ? 0 : row % kQuads * 2 + row / 8 % 2;
  }

  FOVEATE_INLINE void sum_heads(Products& products, int list,
                                float (&scores)[Products::kSlots]) const {
    FOVEATE_UNROLL for (int slot = 0; slot < Products::kSlots; ++slot) {
      scores[slot] = add_head(params_, 0, products.at(list, slot), terms_[list]);
      if (kLists == 1)
        scores[slot] = add_head(params_, scores[slot], products.at(1, slot), terms_[1]);
    }
    FOVEATE_UNROLL for (int quads = kQuads / 2; quads > 0; quads /= 2) {
      const int half = quads * kOwnSlots;
      FOVEATE_UNROLL for (int slot = 0; slot < Products::kSlots / 2; ++slot) {
        if (slot < half) scores[slot] = halve(scores[slot], scores[half + slot], quads * kQuad);
      }
    }
  }

  // `first_key` is the quad's.
  FOVEATE_INLINE void write_blocks(float (&scores)[Products::kSlots], int list,
                                   u32 first_key) const {
    constexpr int kSize = kShape.block_size;
    constexpr int kSlots = lesser(greater(kSize / kQuad, 2), kOwnSlots),
                  kLanes = greater(kSize / kSlots, 1);
    const KeySpan span = spans_[list];
    if (first_key < span.begin || first_key + kQuadKeys > span.end) {
      const u32 past_begin = first_key - span.begin;
      FOVEATE_UNROLL for (int slot = 0; slot < kOwnSlots; ++slot) {
        if (past_begin + column_in_tile(slot) < static_cast<u32>(span.size())) continue;
        scores[slot] = BlockPooling{kShape.sums_blocks}.neutral();
      }
    }
    const auto join = [](float a, float b) {
      return kShape.sums_blocks ? a + b : max_or_nan(a, b);
    };
    FOVEATE_UNROLL for (int first = 0; first < kOwnSlots; first += kSlots) {
      float pooled = scores[first];
      FOVEATE_UNROLL for (int i = 1; i < kSlots; ++i) pooled = join(pooled, scores[first + i]);
      pooled = reduce_lanes<kLanes>(pooled, join);
      if (to_[list] == nullptr || threadIdx.x % kLanes != 0) continue;
      to_[list][(first_key + column_in_tile(first)) / kSize] = pooled;
    }
  }

  const IndexerParams& params_;
  float* to_[kLists];
  KeySpan spans_[kLists];
  float terms_[kThreadRows];
};

}  // namespace foveate::instance
