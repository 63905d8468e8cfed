#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/lists.h"
#include "kernels/params/walk.h"

namespace foveate {

// One thread goes upwards through the tiles that a query's set or window reaches into. Blocks and
// tiles are multiples of 16 keys.
class ChosenTiles {
 public:
  static constexpr int kNone = 1 << 30;
  int tile;
  u32 strips;  // As in Chooser.

  // A query past the end has none.
  FOVEATE_INLINE ChosenTiles(const Lists& lists, int batch, int group, int query, u32 tile_keys) {
    if (query < lists.sets.queries) {
      const i64 set = lists.sets.number(batch, group / lists.groups_per_set, query);
      blocks_ = lists.sets.blocks + set * lists.sets.count, left_ = lists.sets.lengths[set];
      end_ = lists.sight.end(batch, query);
      if (lists.sight.window > 0) window_ = lists.sight.window_of(batch, query);
    }
    take_block(lists);
    advance(lists, tile_keys);
  }

  FOVEATE_INLINE void advance(const Lists& lists, u32 tile_keys) {
    const u32 near = window_.size() > 0 ? window_.first : kNone, lowest = lesser<u32>(key_, near);
    tile = lowest == kNone ? kNone : lowest / tile_keys;
    if (tile == kNone) return;
    const int first = tile * tile_keys, past = first + tile_keys;
    strips = end_ < past || near < past ? Chooser::kCut : 0;
    if (near < past) window_.first = past;
    while (key_ < past) {
      const int stop = lesser(block_end_, past);
      strips |= lowest_bits(ceil_div(stop - key_, kWarpRows)) << (key_ - first) / kWarpRows;
      key_ = stop;
      if (stop == block_end_) take_block(lists);
    }
  }

 private:
  FOVEATE_INLINE void take_block(const Lists& lists) {
    key_ = kNone;
    if (left_-- <= 0) return;
    key_ = *blocks_++ * lists.sets.block_size;
    block_end_ = lesser(key_ + lists.sets.block_size, end_);
  }

  const int* blocks_ = nullptr;
  int left_ = 0, end_ = 0;
  int key_, block_end_;  // What is left of the latest block.
  WindowKeys window_{};
};

}  // namespace foveate
