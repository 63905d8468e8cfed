// What an attention kernel needs beside its functions: addressable tensors, a ticket counter and a
// plan.
#pragma once

#include <optional>

#include "src/cuda/family.h"
#include "src/cuda/planner.h"

namespace foveate::cuda {

// The tensor itself, or a copy that the family can read.
TensorView addressable(const Queue& queue, const TensorView& tensor, const Family& family);

// At most `count` of its columns, from `first` on. It may have none.
TensorView columns_of(TensorView tensor, i64 first, i64 count);

struct WalkRequest {
  const Programs& programs;
  MaskShape shape;
  Schedule schedule;
  RowOrder rows;
  int tile_keys, run_keys, workers;
  int tiles_per_block;  // Or 0, for one block to each worker.
  bool has_mask_bits, ends_maps;
  std::optional<i64> band;
  bool transposed = false;
  bool unrefined = false;     // Whether the kernel would gain nothing from stored bits or an order.
  bool unplanned = false;     // Whether it must take every step.
  bool in_order = false;      // See WalkShape.
  bool has_diagonal = false;  // See PlannerParams.
  bool in_step = false;       // Whether StepPlans will hold the plan.
};

// A launch's share that is about its walk.
struct WalkLayout {
  Schedule schedule{};
  Tiling tiling{};
  u32 blocks = 0;
  int workers = 0, runs_per_step = 0;
  bool draws_tickets = false, in_order = false;
  bool plans_on_host = false;
  std::optional<Planner> planner;  // If the mask is worth planning on the device.
  bool refines = false;
  int stored_slots = 0;
  Room<std::byte> plan;  // Each of these two is empty if the stream or a step is to keep it.
  Room<u32> refinement;
  Room<Piece> pieces;
  Room<TensorMap> ended_maps;
};
WalkLayout lay_out_walk(const WalkRequest& request, ScratchLayout& scratch);

// Launch its kernel before the next walk is made: their plans may share the stream's memory.
Walk ready_walk(const Queue& queue, const WalkLayout& layout, const Scratch& scratch,
                const PlannerInputs& inputs, Ends ends, StepPlans* step = nullptr);

}  // namespace foveate::cuda
