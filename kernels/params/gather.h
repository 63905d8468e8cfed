// The constants and arguments of the Hopper kernels that gather single keys. A task is up to 64
// heads of one query, and a step is 64 of its slots.
#pragma once

#include "kernels/params/backward.h"
#include "kernels/params/mla_cache.h"
#include "kernels/params/results.h"
#include "kernels/params/selection.h"

namespace foveate {

constexpr int kTaskHeads = kWarpgroupRows, kStepSlots = 64;

enum class GatherJob : int {
  kAttend,
  kDifferentiate,
  kSumWeights,  // For each slot, over the heads: the attention weights.
  kSumScores,   // The same for the indexer's scores.
  kDifferentiateScores
};

// How the keys' gradients are added up. The last two are the passes of a repeatable sum: one
// bounds each key's gradient, and the other adds in fixed point to suit.
enum class KeySums : int { kFloat, kMeasure, kFixed };

struct GatherShape {
  GatherJob job;
  int columns;  // A multiple of 8.
  int quantized;
  KeySums sums;

  constexpr int padded_columns() const { return round_up(columns, kSlabColumns); }
  constexpr bool sums_heads() const {
    return job == GatherJob::kSumWeights || job == GatherJob::kSumScores;
  }
  constexpr int warpgroups() const { return job <= GatherJob::kDifferentiate ? 2 : 1; }
  constexpr int threads() const { return (warpgroups() + 1) * 128; }
  constexpr int stages() const { return job == GatherJob::kDifferentiate ? 1 : 2; }
  constexpr int blocks_per_sm() const { return sums_heads() && columns <= 128 ? 3 : 1; }
  // Of 64 x 64, for weights and the scores' gradients.
  constexpr int square_tiles() const {
    return sums_heads() ? 0 : (job == GatherJob::kDifferentiate ? 2 : 1);
  }
  constexpr int shared_bytes() const {
    const int barriers_and_queues = warpgroups() == 2 ? 3072 : 4096;
    return barriers_and_queues + tile_bytes(kTaskHeads + stages() * kStepSlots, columns) +
           (job == GatherJob::kDifferentiate ? tile_bytes(kTaskHeads, kLatentSize) : 0) +
           square_tiles() * tile_bytes(kTaskHeads, kStepSlots);
  }
};

struct GatherSchedule {
  int queries, groups, heads_per_group, head_blocks;
  int splits, slots_per_split;
  u32 tasks;  // Where heads are summed, one of these takes all the blocks of heads in turn.

  FOVEATE_INLINE int heads() const { return groups * heads_per_group; }
  FOVEATE_INLINE int heads_in_tile() const { return lesser(heads_per_group, kTaskHeads); }
};

// Everything without strides is contiguous. A row is [batch][query][head].
struct GatherParams {
  TensorMap query, d_out;
  GatherSchedule schedule;
  Selection selection;
  KeyRows keys;
  float scale;
  Results results;

  const float* per_row;  // The lse or the indexer's weights.
  float* per_slot;       // [batch][query][slot]: sums over the heads.
  const float* d_per_slot;
  float* d_per_row;

  StridedRows out_rows, d_out_rows;
  RowInputs row_inputs;
  RowTerms* row_terms;  // With lse in base 2.
  i64 rows;

  void *d_query, *d_keys;
  float* key_sums;    // [batch][key][group][padded column]
  SharedSums bounds;  // [batch][key][group]
};
constexpr int kGatherHelperThreads = 256, kWarpsToCombine = 8;  // The last is for each row.

}  // namespace foveate
