// What calls must have in common to share a tuning result.
#pragma once

#include <string>

#include "src/cuda/problems.h"

namespace foveate::cuda {

// The share of pairs that the mask keeps is to follow these two.
std::string tuning_key(const ForwardProblem& problem);
std::string tuning_key(const BackwardProblem& problem);

struct DecodeProblem;
std::string tuning_key(const DecodeProblem& problem);
std::string tuning_key(const GatherProblem& problem);
std::string tuning_key(const IndexerProblem& problem);

}  // namespace foveate::cuda
