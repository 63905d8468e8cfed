// The constants and arguments of the kernels that gather single keys. A task is some heads of one
// query, and a step is some of its slots: on Hopper, 64 of each. A task that unites takes the same
// heads of several queries.
#pragma once

#include "kernels/params/backward.h"
#include "kernels/params/block_slots.h"
#include "kernels/params/cache_slots.h"
#include "kernels/params/results.h"
#include "kernels/params/row_format.h"
#include "kernels/params/united.h"

namespace foveate {

constexpr int kTaskHeads = kWarpgroupRows, kStepSlots = 64;
static_assert(BlockSlots::kWindowGrain % kStepSlots == 0);

enum class GatherJob : int {
  kAttend,
  kDifferentiate,
  kSumWeights,  // For each slot, over the heads: the attention weights.
  kSumScores,   // The same for the indexer's scores.
  kDifferentiateScores,
  kSumRows  // For kDifferentiate, the doubtful rows: see row_terms.h.
};

// How the keys' gradients are added up. The last two are the passes of a repeatable sum: one
// bounds each key's gradient, and the other adds in fixed point to suit.
enum class KeySums : int { kFloat, kMeasure, kFixed };

struct GatherShape {
  GatherJob job;
  int columns;  // A multiple of 8.
  // Unless the values have rows of their own, a key's first: all, or whole slabs.
  int value_columns;
  RowFormat format;
  KeySums sums;
  bool selects = false;  // Whether `GatherParams::selected` says which keys, and where they lie.
  bool own_values = false;
  SlotSource source = SlotSource::kOneList;  // Unless it selects.
  WarpGrid warps{};  // With four slices, which also share out the depth of Q K^T.
  int portable_stages = 0, portable_slots = 0;
  bool unites = false;   // Then Hopper's warpgroups split a task's rows, and else its columns.
  int narrow_heads = 0;  // If not 0, there are at most so many, and they are the matmuls' columns.

  constexpr bool is_dense() const { return source == SlotSource::kPages; }
  constexpr bool has_v4_rows() const { return format == RowFormat::kV4Fp8; }
  constexpr bool expands() const { return format != RowFormat::kPlain; }
  constexpr int task_heads() const { return warps.portable() ? warps.rows() : kTaskHeads; }
  constexpr int task_rows() const { return unites ? 2 * kWarpgroupRows : task_heads(); }
  constexpr int query_rows() const { return narrow_heads > 0 ? narrow_heads : task_rows(); }
  constexpr int step_slots() const { return warps.portable() ? portable_slots : kStepSlots; }
  constexpr int padded_columns() const { return round_up(columns, kSlabColumns); }
  constexpr int padded_value_columns() const { return round_up(value_columns, kSlabColumns); }
  constexpr bool sums_heads() const {
    return job == GatherJob::kSumWeights || job == GatherJob::kSumScores;
  }
  constexpr bool has_d_out() const {
    return job == GatherJob::kDifferentiate || job == GatherJob::kSumRows;
  }
  constexpr int warpgroups() const {
    return unites || (job <= GatherJob::kDifferentiate && narrow_heads == 0) ? 2 : 1;
  }
  constexpr int threads() const {
    return warps.portable() ? warps.threads() : (warpgroups() + 1) * 128;
  }
  constexpr bool trades_registers() const { return !warps.portable() && warpgroups() == 2; }
  // Where tasks unite, a step's keys and its own values take a stage each.
  constexpr int stages() const {
    const int room = shared_budget(1) - bytes_beside_stages();
    const int fit = room / tile_bytes(kStepSlots, stage_columns());
    if (unites || narrow_heads > 0) return lesser(fit, unites ? 8 : 3);
    return has_d_out() ? 1 : 2;
  }
  constexpr int stage_columns() const { return greater(padded_columns(), padded_value_columns()); }
  constexpr int blocks_per_sm() const {
    if (warps.portable()) return 256 / threads();
    return sums_heads() && columns <= 128 ? 3 : 1;
  }
  // Of a task's rows by a step's slots, for weights and the scores' gradients.
  constexpr int square_tiles() const {
    if (job == GatherJob::kDifferentiate) return 2;
    return sums_heads() || job == GatherJob::kSumRows || unites ? 0 : 1;
  }
  constexpr int shared_bytes() const {
    return warps.portable() ? portable_bytes() : hopper_bytes();
  }
  constexpr int portable_bytes() const {
    const bool both = has_d_out();
    const int heads = task_heads(), slots = step_slots(), floats = warps.slices * heads * slots;
    const int values = own_values ? warps.padded_bytes(slots, padded_value_columns()) : 16;
    return warps.resident_bytes(heads, padded_columns()) +
           (both ? warps.resident_bytes(heads, padded_value_columns()) : 16) +
           (both ? 2 : 1) * (warps.padded_bytes(heads, slots) + 4 * floats) +
           portable_stages * (warps.padded_bytes(slots, padded_columns()) + values + 4 * slots);
  }
  constexpr int hopper_bytes() const {
    return bytes_beside_stages() + stages() * tile_bytes(kStepSlots, stage_columns());
  }
  constexpr int bytes_beside_stages() const {
    const int barriers_and_queues = warpgroups() == 2 && !has_v4_rows() ? 3072 : 4096;
    return barriers_and_queues + tile_bytes(query_rows(), columns) +
           (has_d_out() ? tile_bytes(query_rows(), value_columns) : 0) +
           square_tiles() * tile_bytes(query_rows(), kStepSlots);
  }
};

struct GatherSchedule {
  int queries, groups, heads_per_group, head_blocks;
  int splits, slots_per_split;
  u32 tasks;  // Where heads are summed, one of these takes all the blocks of heads in turn.
  bool heads_first = false;  // Whether lse and its kin are [batch][head][query].
  int task_queries = 1;
  int parts = 0;  // In dense decode, they take the place of the batches. See pieces.cuh.

  FOVEATE_INLINE int heads() const { return groups * heads_per_group; }
  FOVEATE_INLINE int heads_in_tile() const { return lesser(heads_per_group, kTaskHeads); }
  FOVEATE_INLINE int rows_in_tile() const { return task_queries * heads_in_tile(); }
  FOVEATE_INLINE int query_tiles() const { return ceil_div(queries, task_queries); }
  // A row's place in lse and its kin.
  FOVEATE_INLINE i64 statistic_of(int batch, int query, int head) const {
    return heads_first ? (i64{batch} * heads() + head) * queries + query
                       : (i64{batch} * queries + query) * heads() + head;
  }
};

enum RowDoubt : u8 { kLikeNeighbour = 1, kFar = 2 };

// Sums over a row need a positive factor, so they take the products times the scale's sign.
struct SplitScale {
  float sign, factor;

  FOVEATE_INLINE explicit SplitScale(float scale)
      : sign(scale > 0 ? 1.F : (scale < 0 ? -1.F : 0.F)), factor(scale == 0 ? 1 : sign * scale) {}

  FOVEATE_INLINE RowTerms terms(const RowInputs& inputs, i64 row, int head, RowSums sums) const {
    RowTerms found = inputs.terms(row, head, sums, factor);
    found.shift *= sign;
    return found;
  }
};

// Everything without strides is contiguous. A row is [batch][query][head].
struct GatherParams {
  TensorMap query, d_out;
  StridedRows query_rows;  // The portable path has this and `d_out_rows` in their place.
  GatherSchedule schedule;
  Selection selection;
  KeyRows keys;
  float scale;
  Results results;

  const float* per_row;  // The lse or the indexer's weights.
  float* per_slot;       // [batch][query][slot]: sums over the heads.
  const float* d_per_slot;
  float* d_per_row;
  float index_floor;  // Under the products in an index score: 0 for relu, or -inf.

  StridedRows out_rows, d_out_rows;
  RowInputs row_inputs;
  RowTerms* row_terms;
  u8* row_doubts;
  i64 rows;

  void* d_query;
  JoinedGradients d_keys, d_values;
  // Sparse MLA's are numbered [batch][key][group].
  i64 key_rows;
  float *key_sums, *value_sums;  // [key row][padded column]
  SharedSums bounds;             // [key row], and then the same for values of their own.

  SecondCache second;
  DenseKeys dense;               // In the place of `selection`.
  SplitRequest* split_requests;  // For each part. Null if none may split a request.

  SelectedKeys selected;  // In the place of `selection` and `keys`.
  UnitedSets united;
};
constexpr int kGatherHelperThreads = 256, kWarpsToCombine = 8;  // The last is for each row.

}  // namespace foveate
