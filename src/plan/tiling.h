// The host's side of planning: tile grids, block lists as a term of the mask, and tile counts.
#pragma once

#include <span>

#include "foveate/attention.h"
#include "kernels/params/mask_bits.h"
#include "src/expr/bind.h"

namespace foveate {

Tiling make_tiling(MaskShape shape, i64 tile_queries, i64 tile_keys);

// With one slice for all batches, or all heads, where the mask does not vary with them.
Tiling shared_tiling(Dependence varies, MaskShape shape, RowOrder rows, int tile_keys);
inline Tiling shared_tiling(const BoundFunction& mask, MaskShape shape, RowOrder rows,
                            int tile_keys) {
  return shared_tiling(mask.varies, shape, rows, tile_keys);
}

inline i64 word_count(const Tiling& tiling) { return tiling.rows() * tiling.words_per_row(); }

// Lays a mask's bits out in `bytes` of memory. They stay unused if the mask is cheap, or if not
// even its plan fits.
MaskBits mask_bits_in(void* memory, i64 bytes, const BoundFunction& mask, MaskShape shape);
// Enough for all tiles of this many slices, up to a limit.
i64 bytes_for_mask_bits(const Tiling& tiling);

// Counts a shared slice once for each batch and head of `shape` that uses it.
TileCounts count_tiles(std::span<const TileWord> words, const Tiling& tiling, MaskShape shape);

// How to turn checked lists into a table with a BlockClass for each block. `table` is left null.
TabulateParams tabulation_of(const BlockMask& blocks, MaskShape shape);

Function conjunction(Function first, const Function& second);

// The mask that the lists in `table` and their function describe together.
Function with_block_table(const Function& mask, const TabulateParams& table, int device);

}  // namespace foveate
