// The forward kernels' constants and arguments.
#pragma once

#include "kernels/params/lists.h"
#include "kernels/params/narrowing.h"
#include "kernels/params/varlen.h"
#include "kernels/params/walk.h"

namespace foveate {

constexpr int kLeastPieceRows = 16;

struct ForwardShape {
  int warpgroups;  // Consumers, each with 64 rows.
  int tile_keys;
  int stages;
  bool query_in_registers;
  int blocks_per_sm;
  int head_size, value_size;  // Multiples of 16.
  bool aligned_output;        // Its rows start and end at multiples of 16 bytes.
  bool drops;
  int run_keys;     // A tile is gathered from runs of this many consecutive keys.
  int pooled_keys;  // For `BlockMaxima`, a divisor of its block and of the tile. Or 0.
  int line;         // See RowOrder.
  bool varlen;      // Batches are segments.
  int page_size;    // Or 0.
  bool e4m3_keys;   // And values, in pages. They are widened on their way to the tiles.
  WarpGrid warps;  // With these, `warpgroups` and `query_in_registers` are 0, as is a single stage.
  // Thread blocks with neighbouring queries, which each load part of a tile for all.
  int cluster = 1;
  int bias_bytes = 0;  // Of an entry, if the score's pair read arrives as tiles.
  bool has_ends = false;
  int heads = 1;          // That share their keys and a tall tile, each with whole strips of it.
  bool splits = false;    // Whether a tall tile's task may be a share of the keys.
  int bundle_rows = 0;    // In selected attention. See lists.h.
  bool inverted = false;  // Its tasks gather their rows from a tile's choosers.
  bool tangents = false;  // Each tile and each accumulator then has a twin. See tangents.h.
  // It then reads the copies of narrowing.h, and its head size is a multiple of 32.
  bool eight_bits = false;
  bool plain_score = false;     // Said only in 8 bits.
  bool values_first = false;    // In 8 bits, whether a step's two matmuls run one after the other.
  bool trades_weights = false;  // On the portable path. See trades.cuh.
  bool is_cut = false;          // Whether its tiles start where documents do. See CutTile.

  constexpr int tile_rows() const { return warps.rows() + warpgroups * kWarpgroupRows; }
  constexpr int tile_queries() const { return tile_rows() / heads; }
  constexpr RowOrder order() const { return {tile_queries(), line, is_cut}; }
  constexpr int threads() const {
    return warps.portable() ? warps.threads() : (warpgroups + 1) * 128;
  }
  constexpr int twins() const { return tangents ? 2 : 1; }
  constexpr bool selects() const { return bundle_rows > 0; }
  // For a low tile, the schedule says how many heads it holds, and how many tasks share its keys.
  constexpr bool is_low() const { return tile_rows() <= kWarpgroupRows; }
  constexpr bool may_pack() const { return is_low() || heads > 1; }
  constexpr bool may_split() const { return is_low() || splits; }
  constexpr WalkShape walk() const {
    WalkShape walk{tile_queries(), tile_keys, run_keys, may_pack(), may_split(), false, false};
    return walk.cluster = cluster, walk.is_cut = is_cut, walk;
  }

  // Of the queries and keys. Two bytes count as one.
  constexpr int key_columns() const { return eight_bits ? head_size / 2 : head_size; }
  // Without that, each key has a scale, which costs a multiplication for each score.
  constexpr bool shares_key_scale() const { return plain_score && run_keys == tile_keys; }

  // In 8 bits a warpgroup's own instructions take longest, unless it also waits for P V.
  constexpr bool takes_turns() const { return !eight_bits || values_first; }

  // Each copy that the loader starts slows the consumer's warp beside it. So where a step's runs
  // are consecutive, they go as one.
  constexpr bool joins_runs() const {
    return run_keys < tile_keys && line == 0 && !tangents && !eight_bits && !selects();
  }

  // TMA copies pages in pieces, each within one page and one tile.
  constexpr int piece_rows() const {
    int rows = kLeastPieceRows;
    while (page_size % (2 * rows) == 0 && tile_keys % (2 * rows) == 0) rows *= 2;
    return rows;
  }

  constexpr int producer_registers() const {
    // A second output leaves the consumers no others.
    if (eight_bits && warpgroups == 2 && !values_first && tile_keys + value_size >= 256) return 24;
    return warpgroups == 3
               ? 32
               : (warpgroups == 2 && tile_keys <= 4 * run_keys && page_size == 0 && !selects()
                      ? 40
                      : 56);
  }
  constexpr int registers_at_launch() const { return 65536 / blocks_per_sm / threads() / 8 * 8; }
  constexpr int consumer_registers() const {
    const int left = registers_at_launch() * (warpgroups + 1) - producer_registers();
    return lesser(256, left / warpgroups / 8 * 8);
  }
  constexpr bool trades_registers() const {
    return !warps.portable() && consumer_registers() < 256;
  }
  // Output and scores in fp32, and weights. In 8 bits the softmax needs no room of its own, but the
  // tile's output may.
  constexpr int spare_registers() const {
    const int sums = (value_size + tile_keys) / 2,
              left = consumer_registers() - kRegistersBesideTiles;
    if (!eight_bits) return left - twins() * (sums + tile_keys / 4);
    return left + 8 - sums - tile_keys / 8 - (values_first ? 0 : value_size / 2);
  }
  // The query's last columns, which are in registers: all, or as many slabs as fit.
  constexpr int held_columns() const {
    const int room = query_in_registers ? 4 * spare_registers() : 0;
    return key_columns() <= room ? key_columns() : room / kSlabColumns * kSlabColumns;
  }
  constexpr bool holds_whole_query() const { return held_columns() == key_columns(); }

  constexpr int query_bytes() const { return twins() * tile_bytes(tile_rows(), key_columns()); }
  constexpr int output_bytes() const { return tile_bytes(tile_rows(), value_size); }
  constexpr int shared_budget() const { return foveate::shared_budget(blocks_per_sm); }
  constexpr int stage_bytes() const {
    const int keys = tile_bytes(tile_keys, key_columns());
    if (!eight_bits) return twins() * (keys + tile_bytes(tile_keys, value_size));
    return keys + tile_keys * value_size + 2 * tile_keys / kGroupKeys * int{sizeof(GroupScales)};
  }
  constexpr int essential_bytes() const {
    const int barriers_and_queues = selects() || eight_bits ? 2048 : 1024;
    return barriers_and_queues + query_bytes() +
           stages * (stage_bytes() + bias_tile_bytes(tile_rows(), tile_keys, bias_bytes));
  }
  // Room that is left goes to staging the output for TMA, then to a second query buffer.
  constexpr bool stages_output() const {
    return aligned_output && !may_split() && !warps.portable() && !varlen && !tangents &&
           selects() == inverted && essential_bytes() + output_bytes() <= shared_budget();
  }
  constexpr int bytes_with(int query_stages) const {
    return essential_bytes() + (stages_output() ? output_bytes() : 0) +
           (query_stages - 1) * query_bytes();
  }
  constexpr int query_stages() const {
    return !holds_whole_query() && bytes_with(2) <= shared_budget() ? 2 : 1;
  }
  constexpr int shared_bytes() const {
    if (!warps.portable()) return bytes_with(query_stages());
    const int for_trades = trades_weights ? tile_rows() * (2 * tile_keys + 32) : 0;
    return for_trades + twins() * (warps.resident_bytes(tile_rows(), head_size) +
                                   portable_stages() * (warps.padded_bytes(tile_keys, head_size) +
                                                        warps.padded_bytes(tile_keys, value_size)));
  }
  constexpr int portable_stages() const { return greater(stages, 1); }
  // On the portable path, whether half of the warps are half a step behind the others.
  constexpr bool lags() const { return stages == 2 && warps.threads() == 256; }
};

struct PoolingParams {
  BlockMaxima results;
  float* cells;  // [thread block][warp][cell of `pooled_keys`][row]: the task's largest scores.
  int cells_per_warp;  // A multiple of kPooledAtOnce, with room for a tile past the last key.
};
constexpr int kPooledAtOnce = 32;

struct ForwardParams {
  TensorMap query, key, value, out, bias;
  // The first of each is for the end of a paged request, the second for consecutive runs.
  union {
    TensorMap least_values, whole_key;
  };
  union {
    TensorMap value_row, whole_value;
  };
  StridedRows query_rows, key_rows, value_rows;  // The portable path has these in their place.
  Walk walk;
  Results results;
  float exponent_scale;  // score_factor in base 2.
  PoolingParams pooling;
  Varlen varlen;
  Pages pages;
  bool runs_beside;  // The short requests' kernel, which comes just before.
  Narrowed narrowed;

  template <bool kVarlen>
  FOVEATE_INLINE Segment segment(int batch) const {
    if constexpr (kVarlen) return varlen.segments[batch];
    return {batch, 0, walk.schedule.queries, 0, walk.schedule.keys};
  }
};

struct TangentParams {
  TensorMap query, key, value;
  StridedRows query_rows, key_rows, value_rows, out;
  float* lse;  // Or null.
  Sinks sinks;
  const float* captured;
  float slope_factor;
};

// Other kernels are launched with fewer bytes.
struct DualParams : ForwardParams {
  TangentParams tangents;
};
template <ForwardShape kShape>
using ParamsOf = Choose<kShape.tangents, DualParams, ForwardParams>;

}  // namespace foveate
