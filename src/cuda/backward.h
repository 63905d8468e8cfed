// Attention's backward pass: backward_prepare.cpp makes its launch, and backward.cpp runs it.
#pragma once

#include "src/cuda/row_terms.h"
#include "src/cuda/walk.h"
#include "src/tune/choice.h"

namespace foveate::cuda {

struct PassLaunch {
  std::shared_ptr<const BackwardModule> module;
  WalkLayout walk;
  const char* why_unsplit = nullptr;  // Null if it has parts.
  Room<float> parts;
};

struct BackwardLaunch : tune::Choice {
  const Family* family = nullptr;
  PassLaunch sums;                 // Of the doubtful rows. Without tasks, if the call has them.
  std::vector<PassLaunch> passes;  // The keys' is the first, and the queries' the last.
  std::optional<PassLaunch> bias;  // If those leave it its gradient.
  ScratchLayout scratch;
  Room<float> terms, query_sums;
  Room<Baton> batons;
  Room<u8> stored_scores;
  StoredScores stored_layout{};
  Schedule from_scores{};  // Of the first round.
  Room<ExactSum> exact_sums;
  TermsLayout terms_layout;
};

BackwardLaunch make_launch(const BackwardProblem& problem, const tune::Config& config);
tune::Alternatives alternatives_to(const tune::Config& config, const BackwardProblem& problem);
Explanation describe(const BackwardLaunch& launch, const BackwardProblem& problem);

// Launches each pass, and all that must run before and after them.
void run(const Queue& queue, const BackwardLaunch& launch, const Attention& call,
         const Backward& backward);

}  // namespace foveate::cuda
