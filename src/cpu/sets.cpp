#include <algorithm>

#include "src/cpu/parallel.h"
#include "src/cpu/sparse.h"

namespace foveate::cpu {

void run_sets(Team team, const SetsParams& params) {
  const BlockSets& sets = params.sets;
  share_items(team.threads, sets.sets(), [&] {
    return [&](i64 number) {
      const SetsParams::List list = params.list(number);
      int *const first = sets.blocks + number * sets.count, *end = first;
      for (int entry = 0; entry < sets.count; ++entry) {
        const int block = params.lists.block(list.start, entry, list.blocks);
        if (block >= 0) *end++ = block;
      }
      std::sort(first, end);
      end = std::unique(first, end);
      std::fill(end, first + sets.count, -1);
      sets.lengths[number] = static_cast<int>(end - first);
    };
  });
}

}  // namespace foveate::cpu
