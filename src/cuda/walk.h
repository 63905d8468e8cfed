// Readies what a kernel needs: addressable tensors, a ticket counter and a plan.
#pragma once

#include <mutex>

#include "src/cuda/queue.h"

namespace foveate::cuda {

// The tensor itself, or a copy that TMA or the portable path can address.
TensorView addressable(const Queue& queue, const TensorView& tensor, bool portable);

struct WalkRequest {
  const BoundFunction& mask;
  MaskShape shape;
  Schedule schedule;
  RowOrder rows;
  int tile_keys, run_keys, workers;
  int tiles_per_block;  // Or 0, for one block to each worker.
  MaskBits mask_bits;
  bool transposed;
  const u32* needed = nullptr;  // If given, the kernel has nothing to do where this holds 0.

  int runs_per_step() const { return tile_keys / run_keys; }
};

// It must live until its kernel is launched: the plan may lie in memory that the stream shares.
struct ReadyWalk {
  Walk walk;
  u32 blocks;
  std::unique_lock<std::mutex> lock;
};
ReadyWalk ready_walk(const Queue& queue, const WalkRequest& request);

}  // namespace foveate::cuda
