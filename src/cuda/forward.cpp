#include "src/cuda/forward.h"

#include "src/cuda/configs.h"
#include "src/cuda/planner.h"
#include "src/cuda/stream_memory.h"
#include "src/cuda/tensor_maps.h"
#include "src/plan/tiling.h"

namespace foveate::cuda {
namespace {

// TMA takes no empty tensor, so one row of zeros stands in. It lies past the end and is masked.
TensorView zero_row_like(const Queue& queue, TensorView tensor) {
  tensor.data = queue.allocate<u16>(kLargestHeadSize);
  queue.stream.zero(tensor.data, kLargestHeadSize * sizeof(u16));
  tensor.sizes[2] = 1;
  tensor.strides = {0, 0, 0, 1};
  return tensor;
}

TensorView addressable(const Queue& queue, const TensorView& tensor) {
  if (tensor.sizes[2] == 0) return zero_row_like(queue, tensor);
  if (tma_can_address(tensor)) return tensor;
  Repacking repacking = repacking_of(tensor);
  repacking.copy.data = repacking.params.to =
      queue.allocate<u16>(repacking.rows * repacking.params.row_stride);
  queue.launch_utility(&UtilityModule::repack, repacking.rows, repacking.params);
  return repacking.copy;
}

SinkFormat format_of(const TensorView* sinks) {
  if (sinks == nullptr) return SinkFormat::kNone;
  if (sinks->dtype == DType::kFloat32) return SinkFormat::kFloat;
  return sinks->dtype == DType::kFloat16 ? SinkFormat::kHalf : SinkFormat::kBFloat16;
}

Results results_of(const Queue& queue, const Attention& call, int splits) {
  const TensorView& out = call.results.out;
  Results results{out.data,
                  {out.strides[0], out.strides[1], out.strides[2]},
                  call.value_size(),
                  call.results.lse,
                  call.results.max_scores,
                  call.sinks == nullptr ? nullptr : call.sinks->data,
                  call.sinks == nullptr ? 0 : call.sinks->strides[0],
                  format_of(call.sinks),
                  call.score.factor,
                  nullptr,
                  nullptr};
  if (splits > 1) {
    const i64 parts = call.rows() * splits;
    results.split_statistics = queue.allocate<float>(parts * (2 + call.value_size()));
    results.split_out = results.split_statistics + 2 * parts;
  }
  return results;
}

std::pair<Plan, StoredBits> plan_for(const Queue& queue, const Attention& call,
                                     const ForwardShape& shape, const Schedule& schedule,
                                     bool several_waves, StreamMemory* lasting) {
  // With fewer steps than this in a launch, skipping some saves less than planning costs.
  constexpr int kStepsWorthPlanning = 3;
  // With fewer users of a tile than this, each may as well evaluate it.
  constexpr int kUsersWorthStoring = 4;
  const Tiling tiling = shared_tiling(call.mask, call.shape, shape.tile_queries(), shape.tile_keys);
  const bool brief =
      !several_waves && ceil_div(tiling.key_tiles, schedule.splits) < kStepsWorthPlanning;
  if (!call.masked || brief || tiling.key_tiles == 0) {
    return {{tiling, nullptr, nullptr, call.masked}, {}};
  }

  const Planner planner(call.mask, tiling);
  const auto build = [&](std::byte* memory) { planner.build(queue, memory); };
  std::byte* memory = nullptr;
  if (lasting != nullptr && (call.mask.varies & kOnMemory) == 0 &&
      planner.bytes() <= StreamMemory::kLargestPlan) {
    memory = lasting->plan(planner.key(), planner.bytes(), build);
  } else {
    build(memory = queue.allocate<std::byte>(planner.bytes()));
  }
  if (!several_waves || schedule.packed_heads > 1) return {planner.plan_in(memory), {}};
  const i64 users = call.shape.batches * call.shape.heads / tiling.slices();
  return planner.refine(queue, memory, users >= kUsersWorthStoring);
}

u32* zeroed_counter(const Queue& queue) {
  u32* counter = queue.allocate<u32>(1);
  queue.stream.zero(counter, sizeof(u32));
  return counter;
}

}  // namespace

Schedule schedule_for(const Target& target, const Attention& call, const ForwardShape& shape) {
  return schedule_tasks(call, shape, target.multiprocessors * shape.blocks_per_sm,
                        target.cache_bytes);
}

void launch_forward(const Queue& queue, const ForwardModule& module, const Attention& call) {
  const ForwardShape& shape = module.shape;
  ForwardParams params{};
  const Schedule& schedule = params.schedule = schedule_for(queue.target, call, shape);
  params.query =
      tensor_map(addressable(queue, call.query), schedule.packed_queries, schedule.packed_heads);
  params.key = tensor_map(addressable(queue, call.key), shape.tile_keys);
  params.value = tensor_map(addressable(queue, call.value), shape.tile_keys);
  if (shape.stages_output()) params.out = tensor_map(call.results.out, kWarpRows);
  params.results = results_of(queue, call, schedule.splits);
  params.exponent_scale = call.score.factor * kLog2E;

  const u32 blocks =
      std::min<u32>(schedule.tasks, queue.target.multiprocessors * shape.blocks_per_sm);
  const bool draws_tickets = blocks < schedule.tasks;
  StreamMemory* lasting = StreamMemory::of(queue.stream, queue.target.device);
  if (draws_tickets) {
    params.tickets = lasting != nullptr ? lasting->tickets() : zeroed_counter(queue);
  }
  const auto lock = lasting != nullptr ? lasting->lock() : std::unique_lock<std::mutex>();
  std::tie(params.plan, params.stored_bits) =
      plan_for(queue, call, shape, schedule, draws_tickets, lasting);

  queue.stream.launch(module.forward, blocks, &params, call.mask.words.data(),
                      call.score.words.data());
  if (schedule.splits > 1) {
    queue.stream.launch(module.combine, ceil_div<i64>(call.rows(), kCombineThreads / 32), &params);
  }
}

}  // namespace foveate::cuda
