// The backward kernels' constants and arguments.
#pragma once

#include "kernels/expr/exact_sum.h"
#include "kernels/params/lists.h"
#include "kernels/params/relay.h"
#include "kernels/params/row_terms.h"
#include "kernels/params/rows.h"
#include "kernels/params/stored_scores.h"

namespace foveate {

// Which gradients a launch makes. Its tasks are tiles of their rows; with kAll, of keys, and each
// step makes a share of the query's gradient. kSums makes none, but sums the doubtful rows. kBias
// makes that of the score's pair read: a task is one tile, for the batches and heads that share it.
// kStoring is kKeyAndValue, but also stores the scores' gradients. See stored_scores.h.
enum class Pass : int { kSums, kQuery, kBias, kKey, kValue, kKeyAndValue, kAll, kStoring };

constexpr bool is_by_key(Pass pass) { return pass > Pass::kQuery; }

constexpr int kColumnTermsBytes = 2 * sizeof(float);

struct BackwardShape {
  Pass pass;
  int warpgroups;  // Consumers, each with 64 rows. With one, two blocks share a multiprocessor.
  WarpGrid warps;  // With these, `warpgroups` is 0.
  int tile_columns;
  int run_columns;  // A tile is gathered from runs of this many consecutive columns.
  int line;         // See RowOrder.
  int stages;
  bool paired;  // Two warpgroups or warps share rows, and make other columns of the gradients.
  int head_size, value_size;  // Multiples of 16.
  int plain_score;            // These are flags. The score is the product times a positive factor.
  int drops;
  int exact_sums;
  int aligned_output;
  int owns_queries;  // With kAll, one tile holds all keys, so a step's share of a query is the
                     // whole.
  bool relays;       // With kAll, the shares of a query go through a Relay.
  bool in_order;     // They do so in a fixed order.
  int leaves_bias;   // Its gradient to a launch of kBias.
  int bias_bytes;    // Of an entry, if it arrives as tiles.
  bool has_ends;
  int bundle_rows;           // In selected attention. See lists.h.
  bool doubts_keys = false;  // For the sums, after a forward pass in 8 bits. See row_terms.h.
  // How many of its rows' last columns a warpgroup copies to its spare registers. A narrow tile's
  // matmuls would otherwise wait for shared memory. The query's or key's come first.
  int copied_columns = 0;

  constexpr int tile_rows() const {
    return warps.portable() ? warps.rows() : (paired ? 1 : warpgroups) * kWarpgroupRows;
  }
  constexpr RowOrder order() const { return {tile_rows(), line}; }
  constexpr int threads() const {
    return warps.portable() ? warps.threads() : (warpgroups + 1) * 128;
  }
  constexpr int blocks_per_sm() const {
    return warps.portable() ? greater(1, 256 / threads()) : greater(1, 2 / warpgroups);
  }
  constexpr int shared_budget() const { return foveate::shared_budget(blocks_per_sm()); }
  // The consumers need them all. The scheduler spills a few, which nobody waits for.
  static constexpr int kProducerRegisters = 24;
  constexpr int consumer_registers() const {
    return warpgroups == 3 ? 160 : (warpgroups == 2 ? 240 : 232);
  }

  constexpr bool by_key() const { return is_by_key(pass); }
  constexpr bool selects() const { return bundle_rows > 0; }
  constexpr bool sums_rows() const { return pass == Pass::kSums; }
  constexpr bool sums_bias() const { return pass == Pass::kBias; }
  constexpr bool stores_scores() const { return pass == Pass::kStoring; }
  constexpr bool makes_rows() const { return !sums_rows() && !sums_bias(); }
  constexpr WalkShape walk() const {
    WalkShape walk{tile_rows(), tile_columns, run_columns, false, false, by_key(), true};
    walk.one_tile = sums_bias(), walk.in_order = in_order, walk.in_rounds = stores_scores();
    walk.may_interleave = by_key() && !warps.portable();
    return walk;
  }
  constexpr int slabs() const { return ceil_div(head_size, kSlabColumns); }
  // In no fixed order, into sums that other launches clear and round.
  constexpr bool sums_queries() const { return pass == Pass::kAll && owns_queries == 0 && !relays; }
  // The scores' gradients go to shared memory before a turn, where it is too short for so many.
  constexpr bool publishes_early() const {
    return pass == Pass::kAll && owns_queries == 0 && tile_columns > kSlabColumns;
  }
  // That hides more of a narrow tile's arithmetic, but needs the next stage half a step sooner.
  constexpr bool takes_one_turn() const {
    return pass == Pass::kAll || (warpgroups == 2 && stages > 2 && tile_columns <= kSlabColumns &&
                                  makes_rows() && !selects());
  }
  constexpr bool needs_d_scores() const { return pass != Pass::kValue; }
  // The gradients of captured tensors go with it.
  constexpr bool makes_d_query() const { return pass == Pass::kQuery || pass == Pass::kAll; }
  constexpr bool makes_d_value() const { return pass >= Pass::kValue; }
  // Each warp sends its results through 16 rows of a tile of this width.
  constexpr int staging_columns() const { return greater(head_size, value_size); }
  constexpr bool stages_output() const {
    return aligned_output != 0 && warpgroups == 2 && !paired && staging_columns() <= 128 &&
           makes_rows() && !selects() &&
           (bias_bytes == 0 || bytes_with(1, true) <= shared_budget());
  }
  // With a second, a task's rows arrive while the one before still runs.
  constexpr int row_stages() const {
    if (sums_bias()) return stages;
    return bytes_with(2, stages_output()) <= shared_budget() ? 2 : 1;
  }
  constexpr int bias_stages() const { return sums_bias() ? 1 : stages; }

  // A wide pair has equal head sizes. It holds the last columns of its rows in registers, and makes
  // the keys' gradients in two launches, of half their columns each.
  constexpr bool is_wide() const { return paired && head_size > kWidestResult; }
  constexpr int held_columns() const { return is_wide() ? head_size - 5 * kSlabColumns : 0; }
  constexpr int launches() const { return is_wide() && by_key() ? 2 : 1; }
  // Of tiles that one warpgroup of a pair hands to the other.
  constexpr int handed_tiles() const { return paired ? (pass == Pass::kQuery ? 2 : 1) : 0; }

  // A launch's gradients of a row, side by side.
  constexpr int d_value_column() const {
    return needs_d_scores() && makes_rows() ? head_size / launches() : 0;
  }
  constexpr int gradient_columns() const {
    return d_value_column() + (makes_d_value() ? value_size / launches() : 0);
  }
  // On the portable path, a warp makes the scores of this many of a step's columns at once.
  constexpr int part_columns() const {
    return paired ? tile_columns / 2 : lesser(tile_columns, warps.strips > 1 ? 32 : tile_columns);
  }
  constexpr int tile_registers() const {
    if (warps.portable()) {
      return warps.strips *
             (gradient_columns() / warps.slices + (needs_d_scores() ? 2 : 1) * part_columns()) / 2;
    }
    if (paired) {
      const int own = is_wide() ? head_size / 2 : greater(head_size, value_size);
      return own / 2 + tile_columns + held_columns() / 4;
    }
    return (gradient_columns() + (sums_bias() ? 3 : (needs_d_scores() ? 2 : 1)) * tile_columns) / 2;
  }
  constexpr int spare_registers() const {
    return consumer_registers() - tile_registers() - copied_columns / 4 - kRegistersBesideTiles;
  }
  constexpr int shared_bytes() const {
    return warps.portable() ? portable_bytes() : bytes_with(row_stages(), stages_output());
  }
  constexpr int portable_bytes() const {
    return warps.resident_bytes(tile_rows(), head_size) +
           (needs_d_scores() ? warps.resident_bytes(tile_rows(), value_size) : 16) +
           (pass == Pass::kAll || paired ? warps.padded_bytes(tile_rows(), tile_columns) : 16) +
           (paired ? warps.padded_bytes(tile_rows(), tile_columns) : 0) +
           stages *
               (warps.padded_bytes(tile_columns, head_size) +
                warps.padded_bytes(tile_columns, value_size) + tile_columns * kColumnTermsBytes);
  }
  constexpr int bytes_with(int row_stages, bool staging) const {
    const int barriers_and_queues = selects() ? 1536 : (relays ? 768 : 512);
    const int kept = row_stages * tile_rows(), streamed = stages * tile_columns;
    return tile_bytes(kept, head_size - held_columns()) + tile_bytes(streamed, head_size) +
           tile_bytes(needs_d_scores() ? kept : 0, value_size - held_columns()) +
           tile_bytes(streamed, value_size) + handed_tiles() * tile_rows() * tile_columns * 4 +
           bias_stages() * bias_tile_bytes(tile_rows(), tile_columns, bias_bytes) +
           (staging ? tile_bytes(tile_rows(), staging_columns()) : 0) +
           (pass == Pass::kAll ? 2 * tile_bytes(tile_rows(), tile_columns) : 0) +
           round_up(stages * tile_columns * kColumnTermsBytes + barriers_and_queues, 1024);
  }
};

// Each batch and head's terms are followed by those of this many rows without weights, and more.
constexpr int kPaddingRows = 128;

// What a call's rows hold, as bits of one word.
enum Doubts : u32 { kSomeDoubtful = 1, kSomeFar = 2 };

// The terms as the kernels read them. They lie apart, since a kernel needs them at different times
// and has no registers to keep one in.
struct RowTermsTable {
  float *lse, *delta;  // With the sink. For a plain score, lse is in base 2.
  // Read only if some row is far. For a plain score, the shift. Otherwise the shift stands in for
  // lse, and this is a factor on the weights, which delta already has.
  float* corrections;
  u8* votes;  // For each kVotingRows.
  u32* doubts;
  i64 padded_queries;  // A multiple of kVotingRows.
  // The terms of a batch and head. Those of a group of bundles count as one head's, but its votes
  // stay apart.
  i64 padded_rows;

  FOVEATE_INLINE i64 voting_groups() const { return (padded_queries - kPaddingRows) / kVotingRows; }

  FOVEATE_INLINE void set(i64 index, RowTerms terms, bool plain_score) const {
    const float total = terms.lse + terms.sunk;
    if (plain_score) {
      lse[index] = total * kLog2E, delta[index] = terms.delta, corrections[index] = terms.shift;
      return;
    }
    const float factor = terms.shift == 0 ? 1 : op::apply(op::Exp{}, -total);
    lse[index] = terms.shift == 0 ? total : terms.shift;
    delta[index] = terms.delta * factor, corrections[index] = factor;
  }
};

// Where a call has only some of its rows' keys, the doubtful rows' sums go through memory.
struct PartialKeys {
  RowSums* sums = nullptr;  // Contiguous [batch][head][query].
  bool adds = false;        // If so, the call adds its keys to the sums, and does nothing else.

  FOVEATE_INLINE bool has_sums() const { return sums != nullptr && !adds; }
};

struct RowTermsParams {
  RowInputs inputs;
  PartialKeys partial_keys;
  StridedRows out, d_out;  // Rows start at multiples of 16 bytes.
  RowTermsTable terms;
  int batches, heads, queries;
  float score_factor;
  // To be cleared. It costs less here than in a launch of its own.
  float* query_sums;
  i64 query_sums_count;  // A multiple of 4.
  int bundle_heads = 0;
  StridedRows keys{};
  int key_count = 0, heads_per_key_head = 1;
};
constexpr int kHelperWarps = 4, kMergeThreads = 1024;

// For a launch over the choosers. See round_sums.cuh.
struct RoundSums {
  u32 bands_in_group, first_band, bands;  // The last two are the round's.
  bool is_last;
  float* keys;  // [key batch][key head][copy][strip][gradient column]
  u32 copies, chunks_in_group;
};

struct BackwardParams {
  // Query and output gradient on one side, key and value on the other.
  TensorMap row_products, row_values, column_products, column_values, bias;
  TensorMap d_products_map, d_value_map;  // The first is for the query's or the key's gradient.
  StridedRows row_inputs[2], column_inputs[2];  // The portable path has these in their place.
  Walk walk;
  RowTermsTable terms;
  int query_heads;
  int first_slab;  // Of the columns that this launch makes. Its gradients start there.
  StridedRows d_query, d_key, d_value;
  float* query_sums;  // [batch][head][strip of queries][column], in patches of a slab at most.
  Baton* batons;
  StoredScores stored_scores;
  float* parts;  // [stream][part][row][gradient column], for split tiles.
  SharedSums captured;
  float factor;      // What the scores' gradients have been divided by.
  float kept_scale;  // 1 / (1 - the probability of dropping).
  RowInputs inputs;  // These two are for kSums.
  PartialKeys partial_keys;
  RoundSums round_sums;
};

}  // namespace foveate
