#pragma once

#include <bit>
#include <memory>
#include <vector>

#include "kernels/params/plan.h"
#include "src/cpu/vector_kernels.h"
#include "src/plan/work.h"

namespace foveate::cpu {

// Bounds decide most words, and most tiles of the others; the rest are evaluated.
// So every class is exact.
std::vector<TileWord> classify(const VectorKernels& kernels, const BoundFunction& mask,
                               const Tiling& tiling, int threads);

// With the call's bits, or its own if heads or batches share a costly mask.
struct OwnedPlan : Plan {
  std::vector<TileWord> memory{};
  MaskBits bits{};
  std::shared_ptr<u64[]> bits_memory{};
};
OwnedPlan plan_for(const VectorKernels& kernels, const Attention& call, int threads);

// How many tiles are kept, over all batches and heads.
i64 count_steps(const OwnedPlan& plan, MaskShape shape);

// Calls `visit(first key, keys, whether the tile is partial)` for each kept tile of a row.
template <class Visit>
void for_each_tile(const Plan& plan, int batch, int head, int heads, int query_tile, Visit visit) {
  for (int index = 0; index < plan.tiling.words_per_row(); ++index) {
    const TileWord word = plan.word(batch, head, heads, query_tile, index);
    for (u32 kept = word.kept; kept != 0; kept &= kept - 1) {
      const int bit = std::countr_zero(kept), tile = index * kTilesPerWord + bit;
      visit(tile * kTileKeys, plan.tiling.keys_in(tile), (word.full >> bit & 1) == 0);
    }
  }
}

}  // namespace foveate::cpu
