// The query's gradient in fp32, while the launch over the keys adds it up.
//
// It must be cleared before and rounded after. On Hopper, spare warps of that launch do most of
// both: see kernels/backward/keeper.cuh.
#pragma once

#include "kernels/params/walk.h"

namespace foveate {

constexpr int kKeepersPerBlock = 2;
constexpr u32 kStripsInBatch = 256;

struct QuerySumsTable {
  float* sums;  // [batch][head][strip of queries][column], in patches of a slab at most.
  u32 strips;
  // So many strips are cleared before the launch, and then ahead of its tasks.
  u32 ahead;      // All, or whole batches.
  u32 finishers;  // The keepers that round strips: all or none.

  // These start as zeros.
  u32* lots_drawn;
  u32* lots_cleared;  // For each batch of strips.
  u32* blocks_past;   // The same: how many blocks will add to it no more.
  u32* finished_to;   // Keeper k has rounded strips k, k + finishers, ... before this one.
};

}  // namespace foveate
