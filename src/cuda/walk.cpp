#include "src/cuda/walk.h"

#include <utility>

#include "src/codegen/functor.h"
#include "src/common/dtype.h"
#include "src/common/text.h"
#include "src/cuda/small_plan.h"
#include "src/cuda/tensor_maps.h"
#include "src/plan/tiling.h"

namespace foveate::cuda {
namespace {

// With fewer steps than this in a launch, skipping some saves less than planning costs.
constexpr int kStepsWorthPlanning = 5;
// With fewer users of a tile than this, each may as well evaluate it, unless that is costly.
constexpr int kUsersWorthStoring = 4;

// TMA takes no empty tensor, so one row of zeros stands in. It lies past the end and is masked.
TensorView zero_row_like(const Queue& queue, TensorView tensor) {
  tensor.data = queue.zeros<float>(tensor.sizes[3] + 8);
  tensor.sizes[2] = 1;
  tensor.strides = {0, 0, 0, 1};
  return tensor;
}

int count_slots(const WalkRequest& request, const Planner& planner, const WalkLayout& layout) {
  const i64 users = request.shape.batches * request.shape.heads / layout.tiling.slices();
  if ((users < kUsersWorthStoring && is_short(*request.programs.mask.program)) ||
      request.tile_keys > StoredBits::kMostKeys) {
    return 0;
  }
  const int slots = planner.slots_for_bits(layout.runs_per_step);
  if (!request.band || request.rows.line > 0) return slots;
  // A sample shows a band somewhat too narrow.
  const i64 steps = ceil_div<i64>(*request.band + request.rows.tile_rows, request.tile_keys) + 2;
  return static_cast<int>(std::min<i64>(slots, steps));
}

void lay_out_plan(const WalkRequest& request, bool several_waves, WalkLayout& layout,
                  ScratchLayout& scratch) {
  const Planner& planner =
      layout.planner.emplace(*request.programs.mask.program, layout.tiling,
                             PlanUse{request.transposed, request.in_order, request.has_diagonal});
  const auto is_kept = [&](std::size_t bytes) {
    return request.in_step ||
           (!request.programs.mask_may_change && bytes <= StreamMemory::kLargestPlan);
  };
  if (!is_kept(planner.bytes())) layout.plan = scratch.reserve<std::byte>(planner.bytes());
  // A low tile's heads may differ in their masks, and do not lie as stored bits do.
  const bool has_whole_strips = request.schedule.packed_queries == request.rows.tile_rows;
  layout.refines =
      (several_waves || request.has_mask_bits) && has_whole_strips && !request.unrefined;
  if (!layout.refines) return;
  layout.stored_slots = count_slots(request, planner, layout);
  const i64 words = planner.words_to_refine(layout.stored_slots);
  if (!is_kept(planner.bytes() + words * sizeof(u32))) {
    layout.refinement = scratch.reserve<u32>(words);
  }
}

// Builds and refines the plan, as far as the stream or the step does not have it already.
void add_plan(const Queue& queue, const WalkLayout& layout, const Planner& planner,
              const Scratch& scratch, PlannerInputs inputs, StepPlans* step, Walk& walk) {
  std::byte* memory = scratch[layout.plan];
  u32* own_refinement = scratch[layout.refinement];
  const bool refined_behind = layout.refines && own_refinement == nullptr;
  const std::size_t bytes =
      planner.bytes() +
      (refined_behind ? planner.words_to_refine(layout.stored_slots) * sizeof(u32) : 0);
  const auto stored_in = [&](std::byte* room) -> StoredBits {
    return {refined_behind ? reinterpret_cast<u32*>(room + planner.bytes()) : own_refinement,
            layout.stored_slots};
  };
  const auto fill = [&](std::byte* room) {
    planner.build(queue, inputs, room);
    if (refined_behind) planner.refine(queue, inputs, room, stored_in(room), layout.runs_per_step);
  };
  const auto key = [&] {
    return inputs.mask.key_with(layout.tiling, layout.in_order, bytes, layout.runs_per_step);
  };
  if (step != nullptr) {
    memory = step->plan<std::byte>(key(), bytes, fill);
  } else if (StreamMemory* shared = memory == nullptr ? queue.stream_memory() : nullptr) {
    inputs.needed = nullptr;  // Later calls may need it.
    memory = shared->plan(key(), bytes, fill);
  } else {
    if (memory == nullptr) memory = queue.allocate<std::byte>(bytes);
    fill(memory);
  }
  walk.stored_bits = stored_in(memory);
  if (own_refinement != nullptr) {
    planner.refine(queue, inputs, memory, walk.stored_bits, layout.runs_per_step);
  }
  walk.plan = planner.plan_in(memory, walk.stored_bits);
}

}  // namespace

TensorView addressable(const Queue& queue, const TensorView& tensor, const Family& family) {
  if (tensor.sizes[2] == 0) return zero_row_like(queue, tensor);
  if (family.can_read(tensor)) return tensor;
  Repacking repacking = repacking_of(tensor);
  repacking.copy.data = repacking.params.to =
      queue.allocate<u8>(repacking.rows * repacking.params.row_stride);
  queue.launch_utility(&UtilityModule::repack, repacking.rows, repacking.params);
  return repacking.copy;
}

TensorView columns_of(TensorView tensor, i64 first, i64 count) {
  first = std::min(first, tensor.sizes[3]);
  tensor.data = static_cast<std::byte*>(tensor.data) + first * size_of(tensor.dtype);
  tensor.sizes[3] = std::min(count, tensor.sizes[3] - first);
  return tensor;
}

WalkLayout lay_out_walk(const WalkRequest& request, ScratchLayout& scratch) {
  WalkLayout layout;
  const Schedule& schedule = layout.schedule = request.schedule;
  const Tiling& tiling = layout.tiling =
      shared_tiling(request.programs.mask_varies, request.shape, request.rows, request.run_keys);
  layout.blocks = count_blocks(schedule.tasks, request.workers, request.tiles_per_block);
  layout.workers = request.workers, layout.runs_per_step = request.tile_keys / request.run_keys;
  const bool several_waves = std::cmp_less(request.workers, schedule.tasks);
  layout.in_order = request.in_order;
  layout.draws_tickets = request.in_order || (several_waves && request.tiles_per_block == 0);
  const bool brief =
      !several_waves && !request.has_mask_bits && !request.rows.is_cut &&
      ceil_div(tiling.key_tiles, layout.runs_per_step * schedule.splits) < kStepsWorthPlanning;
  if (request.programs.masked && !request.unplanned && tiling.key_tiles > 0) {
    // Low tiles mostly decode, with other numbers in the mask at every step.
    layout.plans_on_host = !several_waves &&
                           schedule.packed_heads * schedule.packed_queries > kWarpgroupRows &&
                           has_small_plan(*request.programs.mask.program, tiling);
    if (!layout.plans_on_host && !brief) lay_out_plan(request, several_waves, layout, scratch);
  }
  if (schedule.parts > 0) {
    layout.pieces = scratch.reserve<Piece>(tiling.slices() * schedule.ranks());
  }
  if (request.ends_maps) {
    layout.ended_maps = scratch.reserve<TensorMap>(i64{layout.blocks} * kEndedMapsPerBlock);
  }
  return layout;
}

Walk ready_walk(const Queue& queue, const WalkLayout& layout, const Scratch& scratch,
                const PlannerInputs& inputs, Ends ends, StepPlans* step) {
  Walk walk{layout.schedule,
            {layout.tiling, nullptr, nullptr, {.partial = inputs.mask.always_true ? 0 : ~u64{0}}},
            {},
            nullptr,
            scratch[layout.pieces],
            ends,
            scratch[layout.ended_maps]};
  if (layout.draws_tickets) walk.tickets = queue.tickets();
  if (layout.plans_on_host) walk.plan.small = small_plan(inputs.mask, layout.tiling);
  if (layout.planner) add_plan(queue, layout, *layout.planner, scratch, inputs, step, walk);
  if (layout.in_order) walk.plan.order = nullptr;
  if (walk.pieces != nullptr) {
    const BalanceParams params{walk, workers_per_stream(layout.schedule, layout.workers),
                               layout.runs_per_step};
    queue.stream.launch(utility_module(queue.target)->balance, layout.tiling.slices(), &params);
  }
  return walk;
}

}  // namespace foveate::cuda
