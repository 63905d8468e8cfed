#include "src/cuda/bundled/call.h"

#include <bit>
#include <limits>

#include "src/cuda/hopper/family.h"
#include "src/expr/plain.h"

namespace foveate::cuda::bundled {
namespace {

int count_groups(const Selected& selected) {
  return std::max(selected.groups, selected.key_heads());
}

Bundles bundles_for(const Selected& selected) {
  const int heads = selected.heads() / count_groups(selected);
  return {std::max(static_cast<int>(std::bit_ceil<u32>(heads)), kFewestBundleRows), heads};
}

MaskShape shape_of(const Selected& selected) {
  return {selected.batches(), count_groups(selected),
          i64{selected.queries()} * bundles_for(selected).rows, selected.sight.keys};
}

i64 most_tiles(const Selected& selected, i64 tile_keys) {
  const auto spanned = [&](i64 keys, bool aligned) {
    return ceil_div(keys, tile_keys) + (aligned || keys <= 1 ? 0 : 1);
  };
  const i64 block = selected.block_size;
  const i64 listed =
      selected.count * spanned(block, block % tile_keys == 0 || tile_keys % block == 0);
  return std::min(listed + spanned(selected.sight.window, false),
                  ceil_div<i64>(selected.sight.keys, tile_keys));
}

}  // namespace

bool Call::is_possible(const Target& target, const Selected& selected) {
  const Bundles bundles = bundles_for(selected);
  const auto [batches, groups, rows, keys] = shape_of(selected);
  // Rows and choosers are numbered in 32 bits, padding and all.
  constexpr double kMostNumbered = 0x1p29;
  const auto queries =
      static_cast<double>(batches * groups * round_up(selected.queries(), kInversionThreads));
  const auto each = std::max<i64>(bundles.rows, most_tiles(selected, kWarpgroupRows));
  return &family_for(target, {selected.query.dtype}).forward == &hopper::forward_kernels() &&
         selected.block_size % kWarpRows == 0 && selected.block_size <= kMostSelectedKeys &&
         bundles.rows <= kWarpgroupRows && !selected.sight.has_local && selected.scale > 0 &&
         std::max(selected.head_size(), selected.value_size()) <= kWidestResult &&
         queries * static_cast<double>(each) < kMostNumbered;
}

Call::Call(const Target& target, const Selected& selected, const BlockSets& sets)
    : selected(selected),
      bundles(bundles_for(selected)),
      lists{sets, selected.sight, count_groups(selected), count_groups(selected) / selected.groups,
            {},   nullptr},
      mask(bind(keep_all(), Role::kMask, shape_of(selected))),
      score(bind(plain_score(), Role::kScore, shape_of(selected), selected.scale)),
      target_(target) {}

int Call::tiles_per_query(int tile_keys) const {
  return static_cast<int>(most_tiles(selected, tile_keys));
}

i64 Call::scratch_budget() const {
  constexpr i64 kLeast = 64 << 20, kMost = 1 << 30;
  const i64 query_bytes = selected.rows() * selected.head_size() * i64{sizeof(u16)};
  return std::clamp(query_bytes * 3 / 4, kLeast, kMost);
}

AttentionProblem Call::problem() const {
  AttentionProblem problem{};
  problem.shape = shape_of(selected);
  problem.programs.mask = {mask.program, mask.program->id};
  problem.programs.score = {score.program, score.program->id};
  problem.dtype = selected.query.dtype;
  problem.head_size = selected.head_size(), problem.value_size = selected.value_size();
  problem.key_heads = selected.key_heads(), problem.requests = selected.batches();
  problem.plain_score = true;
  return problem;
}

ForwardProblem Call::forward_problem() const {
  return {problem(), target_, &family_for(target_, {selected.query.dtype}), true};
}

BackwardProblem Call::backward_problem() const {
  const AttentionProblem forward = problem();
  return {{forward, forward.programs, forward.programs, selected.key.sizes[0], 0, false,
           selected.deterministic, false, false, false},
          target_,
          &family_for(target_, {selected.query.dtype}),
          true};
}

Walk Call::walk_of_unions(const Queue& queue) const {
  Walk walk{};
  Schedule& schedule = walk.schedule;
  schedule.batches = selected.batches(), schedule.heads = lists.groups;
  schedule.queries = rows(), schedule.keys = selected.sight.keys;
  schedule.heads_per_key_head = lists.groups / selected.key_heads();
  schedule.packed_heads = bundles.heads;
  schedule.member_batches = schedule.member_heads = schedule.splits = 1;
  schedule.query_tiles = ceil_div(rows(), kTileRows);
  schedule.tasks = static_cast<u32>(streams() * schedule.query_tiles);
  walk.tickets = queue.tickets();
  return walk;
}

u32 Call::count_blocks(const Walk& walk) const {
  return cuda::count_blocks(walk.schedule.tasks, target_.multiprocessors, 0);
}

TensorMap Call::map_of_bundles(const TensorView& tensor) const {
  return tensor_map(with_queries_first(tensor), bundles.heads);
}

TensorMap Call::map_of_keys(TensorView tensor, int rows) const {
  if (tensor.sizes[0] == 1) tensor.sizes[0] = selected.batches(), tensor.strides[0] = 0;
  return tensor_map(tensor, rows);
}

}  // namespace foveate::cuda::bundled
