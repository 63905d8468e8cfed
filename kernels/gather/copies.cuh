// What a loader copies to shared memory.
#pragma once

#include "kernels/gather/step_queue.cuh"

namespace foveate {

// Its share of a step's rows: four in each turn, with eight lanes to a row.
class RowCopies {
 public:
  template <class RowOf>
  FOVEATE_INLINE RowCopies(int warp, RowOf row_of) : first_slot_(warp * kMostTurns * kRowsPerTurn) {
    FOVEATE_UNROLL for (int turn = 0; turn < kMostTurns; ++turn) {
      rows_[turn] = has(turn) ? row_of(slot_in(turn)) : nullptr;
    }
  }

  // Zeros fill the last slab.
  template <int kColumns, class Tile>
  FOVEATE_INLINE void start(Tile& tile) const {
    const int part = lane_index() % 8;
    FOVEATE_UNROLL for (int turn = 0; turn < kMostTurns; ++turn) {
      if (!has(turn)) break;
      const u8* from = as_base(rows_[turn] + part * 16);
      // The swizzle repeats after two turns.
      const u32 to = tile.chunk_address(slot_in(turn % 2), part) + turn / 2 * 8 * Tile::kRowBytes;
      FOVEATE_UNROLL for (int slab = 0; slab < ceil_div(kColumns, kSlabColumns); ++slab) {
        start_copy(to + slab * Tile::kSlabBytes, from + slab * Tile::kRowBytes,
                   rows_[turn] == zero_row() || slab * kSlabColumns + part * 8 >= kColumns);
      }
    }
  }

 private:
  static constexpr int kRowsPerTurn = 4;
  static constexpr int kMostTurns = ceil_div(kStepSlots / kRowsPerTurn, kLoaders);

  FOVEATE_INLINE bool has(int turn) const {
    return ((kLoaders - 1) * kMostTurns + turn) * kRowsPerTurn < kStepSlots ||
           first_slot_ + turn * kRowsPerTurn < kStepSlots;
  }
  FOVEATE_INLINE int slot_in(int turn) const {
    return first_slot_ + turn * kRowsPerTurn + lane_index() / 8;
  }

  int first_slot_;
  const u8* rows_[kMostTurns];
};

// The last loader brings each task's query, and the output's gradient.
template <GatherShape kShape>
class QueryCopies {
 public:
  FOVEATE_INLINE void start(const GatherParams& params, auto& storage, int warp, const auto& step) {
    if (warp != kLoaders - 1 || (step.flags & Step::kFirstOfTask) == 0) return;
    if (elected()) {
      Barrier& loaded = storage.query_ring.claim(at_);
      const int rows = params.schedule.rows_in_tile();
      if constexpr (kShape.has_d_out()) {
        storage.d_out.join_load(params.d_out, step.task.coordinates(), loaded, rows);
      }
      storage.query.load(params.query, step.task.coordinates(), loaded, rows);
    }
    __syncwarp();
    at_.advance();
  }

  // For the scheduler, which is a few steps ahead.
  FOVEATE_INLINE static void prefetch(const GatherParams& params, const GatherTask& task) {
    if (!elected()) return;
    SharedTile<u16, kTaskHeads, kShape.padded_columns()>::prefetch(params.query,
                                                                   task.coordinates());
    if constexpr (kShape.has_d_out()) {
      SharedTile<u16, kTaskHeads, kShape.padded_value_columns()>::prefetch(params.d_out,
                                                                           task.coordinates());
    }
  }

 private:
  Cursor<1> at_;
};

}  // namespace foveate
