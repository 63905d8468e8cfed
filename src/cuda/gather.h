// The kernels in which each query gathers its keys: gather_prepare.cpp makes their launch, and
// gather.cpp runs it.
#pragma once

#include "src/cuda/family.h"
#include "src/cuda/queue.h"
#include "src/cuda/sparse_modules.h"
#include "src/tune/choice.h"

namespace foveate::cuda {

struct GatherKernel {
  SparseModule module{};
  u32 blocks = 0;
};

struct GatherLaunch : tune::Choice {
  const Family* family = nullptr;
  GatherSchedule schedule{};
  std::optional<SparseModule> unite;  // Before all others, if tasks walk the union of several sets.
  GatherKernel main;
  // For gradients: the sums of doubtful rows, before it, and a repeatable sum's second pass.
  GatherKernel row_sums, fixed_sums;
  ScratchLayout scratch;
  Room<float> splits, key_sums, value_sums, bounds;
  Room<ExactSum> exact_bounds;
  Room<RowTerms> row_terms;
  Room<u8> row_doubts;
  Room<SplitRequest> split_requests;
};

GatherLaunch make_launch(const GatherProblem& problem, const tune::Config& config);
Explanation describe(const GatherLaunch& launch, const GatherProblem& problem);
tune::Alternatives alternatives_to(const tune::Config& config, const GatherProblem& problem);

void run(const Queue& queue, const GatherLaunch& launch, const Gather& call,
         const SparseResults& results);
// Sums over the heads.
void run(const Queue& queue, const GatherLaunch& launch, const Gather& call, const float* per_row,
         float* per_slot);
void run(const Queue& queue, const GatherLaunch& launch, const Gather& call,
         const GatherGradients& gradients);

}  // namespace foveate::cuda
