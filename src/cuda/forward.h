// Attention's forward pass: forward_prepare.cpp makes its launch, and forward.cpp runs it.
#pragma once

#include "src/cuda/walk.h"
#include "src/tune/choice.h"

namespace foveate::cuda {

struct ForwardLaunch : tune::Choice {
  const Family* family = nullptr;
  std::shared_ptr<const ForwardModule> module;
  std::shared_ptr<const NarrowingModule> narrowing;  // In 8 bits.
  WalkLayout walk;
  ScratchLayout scratch;
  Room<float> splits, pooled_cells;
  Room<int> seen_pages;
  int cells_per_warp = 0;
};

ForwardLaunch make_launch(const ForwardProblem& problem, const tune::Config& config);
tune::Alternatives alternatives_to(const tune::Config& config, const ForwardProblem& problem);
Explanation describe(const ForwardLaunch& launch, const ForwardProblem& problem);

// Launches the forward kernel, and all that must run before and after it.
void run(const Queue& queue, const ForwardLaunch& launch, const Attention& call);

}  // namespace foveate::cuda
