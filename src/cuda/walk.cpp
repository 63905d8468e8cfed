#include "src/cuda/walk.h"

#include <utility>

#include "src/codegen/functor.h"
#include "src/cuda/planner.h"
#include "src/cuda/stream_memory.h"
#include "src/cuda/tensor_maps.h"
#include "src/plan/tiling.h"

namespace foveate::cuda {
namespace {

// TMA takes no empty tensor, so one row of zeros stands in. It lies past the end and is masked.
TensorView zero_row_like(const Queue& queue, TensorView tensor) {
  tensor.data = queue.zeros<float>(tensor.sizes[3] + 8);
  tensor.sizes[2] = 1;
  tensor.strides = {0, 0, 0, 1};
  return tensor;
}

std::pair<Plan, StoredBits> plan_for(const Queue& queue, const WalkRequest& request,
                                     bool several_waves, StreamMemory* lasting) {
  const Schedule& schedule = request.schedule;
  // With fewer steps than this in a launch, skipping some saves less than planning costs.
  constexpr int kStepsWorthPlanning = 3;
  // With fewer users of a tile than this, each may as well evaluate it, unless that is costly.
  constexpr int kUsersWorthStoring = 4;
  const Tiling tiling = shared_tiling(request.mask, request.shape, request.rows, request.run_keys);
  const bool brief =
      !several_waves &&
      ceil_div(tiling.key_tiles, request.runs_per_step() * schedule.splits) < kStepsWorthPlanning;
  if (request.mask.always_true || brief || tiling.key_tiles == 0) {
    return {{tiling, nullptr, nullptr, !request.mask.always_true}, {}};
  }

  const Planner planner(request.mask, tiling, request.mask_bits, request.transposed);
  std::byte* memory = nullptr;
  if (lasting != nullptr && (request.mask.varies & kOnMemory) == 0 &&
      planner.bytes() <= StreamMemory::kLargestPlan) {
    memory = lasting->plan(planner.key(), planner.bytes(),
                           [&](std::byte* room) { planner.build(queue, room); });
  } else {
    memory = queue.allocate<std::byte>(planner.bytes());
    planner.build(queue, memory, request.needed);
  }
  if (!(several_waves || request.mask_bits.given()) || schedule.packed_heads > 1 ||
      request.needed != nullptr) {
    return {planner.plan_in(memory), {}};
  }
  const i64 users = request.shape.batches * request.shape.heads / tiling.slices();
  return planner.refine(queue, memory,
                        users >= kUsersWorthStoring || !is_short(*request.mask.program),
                        request.runs_per_step());
}

}  // namespace

TensorView addressable(const Queue& queue, const TensorView& tensor, bool portable) {
  if (tensor.sizes[2] == 0) return zero_row_like(queue, tensor);
  if (portable ? tma_can_store(tensor) : tma_can_address(tensor)) return tensor;
  Repacking repacking = repacking_of(tensor);
  repacking.copy.data = repacking.params.to =
      queue.allocate<u16>(repacking.rows * repacking.params.row_stride);
  queue.launch_utility(&UtilityModule::repack, repacking.rows, repacking.params);
  return repacking.copy;
}

ReadyWalk ready_walk(const Queue& queue, const WalkRequest& request) {
  ReadyWalk ready{{request.schedule, {}, {}, nullptr, nullptr},
                  count_blocks(request.schedule.tasks, request.workers, request.tiles_per_block),
                  {}};
  const bool several_waves = std::cmp_less(request.workers, request.schedule.tasks);
  StreamMemory* lasting = StreamMemory::of(queue.stream, queue.target.device);
  if (several_waves && request.tiles_per_block == 0) {
    ready.walk.tickets = lasting != nullptr ? lasting->tickets() : queue.zeros<u32>(1);
  }
  if (lasting != nullptr) ready.lock = lasting->lock();
  std::tie(ready.walk.plan, ready.walk.stored_bits) =
      plan_for(queue, request, several_waves, lasting);
  if (request.schedule.parts > 0) {
    const i64 slices = ready.walk.plan.tiling.slices();
    ready.walk.pieces = queue.allocate<Piece>(slices * request.schedule.ranks());
    const BalanceParams params{ready.walk, workers_per_stream(request.schedule, request.workers),
                               request.runs_per_step()};
    queue.stream.launch(utility_module(queue.target)->balance, slices, &params);
  }
  return ready;
}

}  // namespace foveate::cuda
