// What the backward pass keeps for each row, and the kernels' constants and arguments.
#pragma once

#include "kernels/expr/exact_sum.h"
#include "kernels/expr/ops.h"
#include "kernels/params/rows.h"
#include "kernels/params/sinks.h"
#include "kernels/params/walk.h"

namespace foveate {

// A weight is exp(score - lse), and its score's gradient is weight * (weight's gradient - delta).
struct RowTerms {
  float lse, delta;

  FOVEATE_INLINE static RowTerms without_weights() { return {infinity(), 0}; }
};

// The forward pass's statistics and their gradients, contiguous [batch][head][query].
struct RowInputs {
  const float* lse;
  const float* d_lse;  // This and `d_sinks` may be null.
  float* d_sinks;      // Each row's share.
  Sinks sinks;

  // `dot` is the row's output times its gradient.
  FOVEATE_INLINE RowTerms terms(i64 row, int head, float dot) const {
    const float own = lse[row];
    if (d_sinks != nullptr) d_sinks[row] = 0;
    if (own == -infinity()) return RowTerms::without_weights();
    float extra = 0;
    if (sinks.given()) {
      const float gap = sinks.of(head) - own;
      extra = greater(gap, 0.F) +
              op::apply(op::Log1p{}, op::apply(op::Exp{}, -op::apply(op::Abs{}, gap)));
      if (d_sinks != nullptr) d_sinks[row] = -dot * op::apply(op::Sigmoid{}, gap);
    }
    // The caller's lse leaves the sink out, so it follows weights that are larger by exp(extra).
    const float pull = d_lse == nullptr ? 0 : d_lse[row];
    return {own + extra, pull == 0 ? dot : dot - pull * op::apply(op::Exp{}, extra)};
  }
};

// Which gradients a launch makes. Its tasks are tiles of their rows; with kAll, of keys, and the
// query's gradient is summed in no fixed order.
enum class Pass : int { kQuery, kKey, kValue, kKeyAndValue, kAll };

// The query's sums lie in patches: [batch][head][strip of queries][slab].
constexpr int kPatchEntries = kWarpRows * kSlabColumns;

struct BackwardShape {
  Pass pass;
  int warpgroups;  // Consumers, each with 64 rows. With one, two blocks share a multiprocessor.
  int tile_columns;
  int run_columns;  // A tile is gathered from runs of this many consecutive columns.
  int line;         // See RowOrder.
  int stages;
  int head_size, value_size;  // Multiples of 16.
  int plain_score;            // These are flags. The score is the product times a positive factor.
  int drops;
  int exact_sums;
  int aligned_output;
  WarpGrid warps;  // With these, `warpgroups` is 0.

  constexpr int tile_rows() const { return warps.rows() + warpgroups * kWarpgroupRows; }
  constexpr RowOrder order() const { return {tile_rows(), line}; }
  constexpr int threads() const {
    return warps.portable() ? warps.threads() : (warpgroups + 1) * 128;
  }
  constexpr int blocks_per_sm() const {
    return warps.portable() ? greater(1, 256 / threads()) : 2 / warpgroups;
  }
  constexpr int shared_budget() const { return foveate::shared_budget(blocks_per_sm()); }
  // The consumers need them all. The scheduler spills a few, which nobody waits for.
  static constexpr int kProducerRegisters = 24;
  constexpr int consumer_registers() const { return warpgroups == 2 ? 240 : 232; }

  constexpr bool by_key() const { return pass != Pass::kQuery; }
  constexpr WalkShape walk() const {
    return {tile_rows(), tile_columns, run_columns, false, by_key(), true};
  }
  constexpr int slabs() const { return ceil_div(head_size, kSlabColumns); }
  constexpr bool needs_d_scores() const { return pass != Pass::kValue; }
  // The gradients of captured tensors go with it.
  constexpr bool makes_d_query() const { return pass == Pass::kQuery || pass == Pass::kAll; }
  constexpr bool makes_d_value() const { return pass != Pass::kQuery && pass != Pass::kKey; }
  // Each warp sends its results through 16 rows of a tile of this width.
  constexpr int staging_columns() const { return greater(head_size, value_size); }
  constexpr bool stages_output() const {
    return aligned_output != 0 && warpgroups == 2 && staging_columns() <= 128;
  }
  // A row's gradients, side by side.
  constexpr int d_value_column() const { return needs_d_scores() ? head_size : 0; }
  constexpr int gradient_columns() const {
    return d_value_column() + (makes_d_value() ? value_size : 0);
  }
  constexpr int tile_registers() const {
    return (gradient_columns() / greater(warps.slices, 1) +
            (needs_d_scores() ? 2 : 1) * tile_columns) /
           2;
  }
  constexpr int shared_bytes() const {
    return warps.portable() ? portable_bytes() : hopper_bytes();
  }
  constexpr int portable_bytes() const {
    return warps.resident_bytes(tile_rows(), head_size) +
           (needs_d_scores() ? warps.resident_bytes(tile_rows(), value_size) : 16) +
           (pass == Pass::kAll ? warps.padded_bytes(tile_rows(), tile_columns) : 16) +
           stages * (warps.padded_bytes(tile_columns, head_size) +
                     warps.padded_bytes(tile_columns, value_size) +
                     tile_columns * int{sizeof(RowTerms)});
  }
  constexpr int hopper_bytes() const {
    constexpr int kBarriersAndQueues = 512;
    const int streamed = stages * tile_columns;
    return tile_bytes(tile_rows() + streamed, head_size) +
           tile_bytes((needs_d_scores() ? tile_rows() : 0) + streamed, value_size) +
           (stages_output() ? tile_bytes(tile_rows(), staging_columns()) : 0) +
           (pass == Pass::kAll ? 2 * tile_bytes(tile_rows(), tile_columns) : 0) +
           round_up(stages * tile_columns * int{sizeof(RowTerms)} + kBarriersAndQueues, 1024);
  }
};

// Each batch and head's terms are followed by those of this many rows without weights, and more.
constexpr int kPaddingRows = 128;

// Apart, since the kernel needs them at different times and has no registers to keep one in.
struct RowTermsTable {
  float *lse, *delta;
  i64 padded_queries;  // A multiple of 4.
};

struct RowTermsParams {
  RowInputs inputs;
  StridedRows out, d_out;  // Rows start at multiples of 16 bytes.
  RowTermsTable terms;
  i64 streams;
  int heads, queries;
  float lse_scale;
  // To be cleared. It costs less here than in a launch of its own.
  float* query_sums;
  i64 query_sums_count;  // A multiple of 4.
};
constexpr int kRowTermsThreads = 256, kLanesPerRow = 8, kMergeThreads = 1024;

struct BackwardParams {
  // Query and output gradient on one side, key and value on the other.
  TensorMap row_products, row_values, column_products, column_values;
  TensorMap d_products_map, d_value_map;  // The first is for the query's or the key's gradient.
  StridedRows row_inputs[2], column_inputs[2];  // The portable path has these in their place.
  Walk walk;
  RowTermsTable terms;
  int query_heads;
  StridedRows d_query, d_key, d_value;
  float* query_sums;  // For kAll.
  float* parts;       // [stream][part][row][gradient column], for split tiles.
  SharedSums captured;
  float factor;      // What the scores' gradients have been divided by.
  float kept_scale;  // 1 / (1 - the probability of dropping).
};

}  // namespace foveate
