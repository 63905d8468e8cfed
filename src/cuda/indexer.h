// Launches the indexer and the top-k.
#pragma once

#include "src/cuda/queue.h"
#include "src/plan/sparse_backend.h"

namespace foveate::cuda {

void launch_select(const Queue& queue, const SelectParams& params);
void launch_indexer(const Queue& queue, const Indexing& call);

}  // namespace foveate::cuda
