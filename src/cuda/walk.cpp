#include "src/cuda/walk.h"

#include <utility>

#include "src/codegen/functor.h"
#include "src/common/dtype.h"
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

void lay_out_plan(const WalkRequest& request, bool several_waves, WalkLayout& layout,
                  ScratchLayout& scratch) {
  const Program& mask = *request.programs.mask.program;
  const Planner& planner = layout.planner.emplace(mask, layout.tiling, request.transposed);
  if ((request.programs.mask_varies & kOnMemory) != 0 ||
      planner.bytes() > StreamMemory::kLargestPlan) {
    layout.plan = scratch.reserve<std::byte>(planner.bytes());
  }
  if (!(several_waves || request.has_mask_bits) || request.schedule.packed_heads > 1 ||
      request.unrefined) {
    return;
  }
  const i64 users = request.shape.batches * request.shape.heads / layout.tiling.slices();
  if ((users >= kUsersWorthStoring || !is_short(mask)) &&
      request.tile_keys <= StoredBits::kMostKeys) {
    layout.stored_slots = planner.slots_for_bits(layout.runs_per_step);
  }
  layout.refinement = scratch.reserve<u32>(planner.words_to_refine(layout.stored_slots));
}

// Builds the plan, unless the stream has it already.
std::byte* plan_memory(const Queue& queue, const Planner& planner, const PlannerInputs& inputs,
                       std::byte* scratch) {
  if (StreamMemory* shared = scratch == nullptr ? queue.stream_memory() : nullptr) {
    return shared->plan(planner.key(inputs.mask), planner.bytes(), [&](std::byte* room) {
      planner.build(queue, {inputs.mask, inputs.bits}, room);  // Later calls may need it.
    });
  }
  std::byte* memory = scratch != nullptr ? scratch : queue.allocate<std::byte>(planner.bytes());
  planner.build(queue, inputs, memory);
  return memory;
}

}  // namespace

TensorView addressable(const Queue& queue, const TensorView& tensor, const Family& family) {
  if (tensor.sizes[2] == 0) return zero_row_like(queue, tensor);
  if (family.can_read(tensor)) return tensor;
  Repacking repacking = repacking_of(tensor);
  repacking.copy.data = repacking.params.to =
      queue.allocate<u16>(repacking.rows * repacking.params.row_stride);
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
  layout.draws_tickets = several_waves && request.tiles_per_block == 0;
  const bool brief =
      !several_waves &&
      ceil_div(tiling.key_tiles, layout.runs_per_step * schedule.splits) < kStepsWorthPlanning;
  if (request.programs.masked && !brief && !request.unplanned && tiling.key_tiles > 0) {
    lay_out_plan(request, several_waves, layout, scratch);
  }
  if (schedule.parts > 0) {
    layout.pieces = scratch.reserve<Piece>(tiling.slices() * schedule.ranks());
  }
  return layout;
}

Walk ready_walk(const Queue& queue, const WalkLayout& layout, const Scratch& scratch,
                const PlannerInputs& inputs) {
  Walk walk{layout.schedule,
            {layout.tiling, nullptr, nullptr, !inputs.mask.always_true},
            {},
            nullptr,
            scratch[layout.pieces]};
  if (layout.draws_tickets) {
    const StreamMemory* shared = queue.stream_memory();
    walk.tickets = shared != nullptr ? shared->tickets() : queue.zeros<u32>(1);
  }
  if (const auto& planner = layout.planner) {
    std::byte* memory = plan_memory(queue, *planner, inputs, scratch[layout.plan]);
    walk.plan = planner->plan_in(memory);
    if (u32* refinement = scratch[layout.refinement]) {
      walk.stored_bits = {refinement, layout.stored_slots};
      walk.plan = planner->refine(queue, inputs, memory, walk.stored_bits, layout.runs_per_step);
    }
  }
  if (walk.pieces != nullptr) {
    const BalanceParams params{walk, workers_per_stream(layout.schedule, layout.workers),
                               layout.runs_per_step};
    queue.stream.launch(utility_module(queue.target)->balance, layout.tiling.slices(), &params);
  }
  return walk;
}

}  // namespace foveate::cuda
