// The kernels' configurations: which fit on the chip, and which to use.
#pragma once

#include <string>
#include <vector>

#include "src/plan/work.h"

namespace foveate::cuda {

constexpr int kLargestHeadSize = 256;

// Such as "128x128-s2-regs": the tile, the stages, where the query is kept, and then any number of
// blocks that share a multiprocessor.
std::string name_of(const ForwardShape& shape);
// Such as "dkv-128x64-s3".
std::string name_of(const BackwardShape& shape);

std::vector<std::string> feasible_configs(const Attention& call);

// The pinned configuration; or the best one, then smaller ones in case the user's functions spill.
std::vector<ForwardShape> shapes_to_try(const Attention& call, int multiprocessors);

// For each launch of the backward pass, the same.
std::vector<std::vector<BackwardShape>> passes_to_try(const Attention& call,
                                                      const Backward& backward);

}  // namespace foveate::cuda
