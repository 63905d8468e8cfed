// Selected attention and DeepSeek's sparse attention on the CPU.
#pragma once

#include "src/cpu/vector_kernels.h"
#include "src/plan/sparse_backend.h"

namespace foveate::cpu {

struct Team {
  const VectorKernels& kernels;
  int threads;
};

void run_sets(Team team, const SetsParams& params);
void run_attend(Team team, const Gather& call, const SparseResults& results);
void run_sum_heads(Team team, const Gather& call, GatherJob job, const float* per_row,
                   float* per_slot);
// `key_sums` is scratch: a float for each entry of the keys, and of values of their own.
void run_differentiate(Team team, const Gather& call, const GatherGradients& gradients,
                       float* key_sums);
void run_indexer(Team team, const Indexing& call);
void run_select(Team team, const SelectParams& params);

}  // namespace foveate::cpu
