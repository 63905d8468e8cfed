#include "src/cuda/small_plan.h"

#include <algorithm>

#include "src/common/dtype.h"
#include "src/common/lru_cache.h"
#include "src/cpu/planner.h"

namespace foveate::cuda {

bool has_small_plan(const Program& mask, const Tiling& tiling) {
  // The host cannot read the device's tensors, and may round otherwise.
  for (int index = 0; index < mask.graph.size(); ++index) {
    if (mask.graph[index].op == Op::kLoad || is_real(mask.graph[index].dtype)) return false;
  }
  return tiling.slices() == 1 && tiling.line == 0 && tiling.words_per_row() == 1 &&
         tiling.rows() * tiling.key_tiles <= SmallPlan::kMostTiles;
}

SmallPlan small_plan(const BoundFunction& mask, const Tiling& tiling) {
  constexpr int kRemembered = 256;
  static auto& plans = *new LruCache<SmallPlan>(kRemembered);
  return *plans.get(mask.key_with(tiling), [&] {
    const auto plan = std::make_shared<SmallPlan>();
    int first = 0;
    for (const TileWord row : cpu::classify(*cpu::supported_kernels().front(), mask, tiling, 1)) {
      plan->empty |= u64{~row.kept & tiling.tiles_in(0)} << first;
      plan->partial |= u64{~row.full & tiling.tiles_in(0)} << first;
      first += tiling.key_tiles;
    }
    return plan;
  });
}

}  // namespace foveate::cuda
