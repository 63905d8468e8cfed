// Three warps bring each step's rows, and one of them each task's query.
#pragma once

#include "kernels/gather/expander.cuh"

namespace foveate {

template <class Element, GatherShape kShape>
class GatherLoader {
 public:
  using Storage = GatherStorage<Element, kShape>;

  FOVEATE_INLINE GatherLoader(const GatherParams& params, Storage& storage, int warp)
      : params_(params), storage_(storage), warp_(warp) {}

  FOVEATE_INLINE void run() {
    if constexpr (kShape.expands()) {
      Expander<Element, kShape>(storage_).run_loader(warp_,
                                                     [&](const auto& step) { load_query(step); });
    } else {
      storage_.for_each_step([&](const auto& step, bool, bool, auto at) { copy_rows(step, at); });
    }
  }

 private:
  using Tile = typename Storage::Tile;

  FOVEATE_INLINE void load_query(const GatherStep<kShape>& step) {
    if (warp_ != kLoaders - 1 || (step.flags & Step::kFirstOfTask) == 0) return;
    if (elected()) {
      Barrier& loaded = storage_.query_ring.claim(query_at_);
      const int heads = params_.schedule.heads_in_tile();
      if constexpr (kShape.has_d_out()) {
        storage_.d_out.join_load(params_.d_out, step.task.coordinates(), loaded, heads);
      }
      storage_.query.load(params_.query, step.task.coordinates(), loaded, heads);
    }
    __syncwarp();
    query_at_.advance();
  }

  // Four rows in each turn, with eight lanes to a row.
  FOVEATE_INLINE void copy_rows(const GatherStep<kShape>& step, Cursor<kShape.stages()> at) {
    constexpr int kRowsPerTurn = 4, kMostTurns = ceil_div(kStepSlots / kRowsPerTurn, kLoaders);
    const int first_slot = warp_ * kMostTurns * kRowsPerTurn, part = lane_index() % 8;
    const auto slot_in = [&](int turn) {
      return first_slot + turn * kRowsPerTurn + lane_index() / 8;
    };
    const u8* rows[kMostTurns];
    FOVEATE_UNROLL for (int turn = 0; turn < kMostTurns; ++turn) rows[turn] =
        step.rows[slot_in(turn) % kStepSlots];
    Barrier& loaded = storage_.key_ring.claim(at);
    FOVEATE_UNROLL for (int turn = 0; turn < kMostTurns; ++turn) {
      if (first_slot + turn * kRowsPerTurn >= kStepSlots) break;
      const u8* from = as_base(rows[turn] + part * 16);
      // The swizzle repeats after two turns.
      const u32 to = storage_.keys[at.stage].chunk_address(slot_in(turn % 2), part) +
                     turn / 2 * 8 * Tile::kRowBytes;
      FOVEATE_UNROLL for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        start_copy(to + slab * Tile::kSlabBytes, from + slab * Tile::kRowBytes,
                   rows[turn] == zero_row() || slab * kSlabColumns + part * 8 >= kShape.columns);
      }
    }
    load_query(step);
    await_copies();
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) loaded.arrive();
  }

  const GatherParams& params_;
  Storage& storage_;
  int warp_;
  Cursor<1> query_at_;
};

}  // namespace foveate
