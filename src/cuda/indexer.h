// The indexer's launch, and the top-k.
#pragma once

#include "src/cuda/family.h"
#include "src/cuda/queue.h"
#include "src/cuda/sparse_modules.h"
#include "src/tune/choice.h"

namespace foveate::cuda {

struct IndexerLaunch : tune::Choice {
  const Family* family = nullptr;
  IndexerShape shape{};
  SparseModule module{};
  ScoreRows rows{};  // Without their memory, and with as many tiles as a chunk has.
  i64 tiles = 0;     // Of all chunks.
  i64 blocks = 0;    // Of a row.
  u32 segment_keys = 0;
  int piece_keys = 0, workers = 0;
  ScratchLayout scratch;
  Room<float> scores, block_scores;  // The second if blocks are not pooled on chip.
};

// The rules' choice.
IndexerShape indexer_shape(const IndexerProblem& problem);

IndexerLaunch make_launch(const IndexerProblem& problem, const tune::Config& config);
tune::Alternatives alternatives_to(const tune::Config& config, const IndexerProblem& problem);

void run(const Queue& queue, const IndexerLaunch& launch, const Indexing& call);
void launch_select(const Queue& queue, const SelectParams& params);

}  // namespace foveate::cuda
