// The attention kernels' configurations: which fit on the chip, and which the rules choose.
#pragma once

#include <string>
#include <vector>

#include "src/plan/work.h"
#include "src/tune/choice.h"

namespace foveate::cuda {

constexpr int kLargestHeadSize = 256;

// Such as "128x128-s2-regs": the tile, the stages, where the query is kept, and then any number of
// blocks that share a multiprocessor.
std::string name_of(const ForwardShape& shape);
// Such as "dkv-128x64-s3". A kernel of the backward pass joins those of its launches with " + ".
std::string name_of(const BackwardShape& shape);
bool names_backward(std::string_view config);

std::vector<std::string> feasible_kernels(const Attention& call);
std::vector<std::string> feasible_kernels(const Attention& call, const Backward& backward);

// The kernel that `config` names; or the best, then smaller ones in case the user's functions
// spill.
std::vector<ForwardShape> shapes_to_try(const Attention& call, const tune::Config& config,
                                        int multiprocessors);
// For each launch of the backward pass, the same.
std::vector<std::vector<BackwardShape>> passes_to_try(const Attention& call,
                                                      const Backward& backward,
                                                      const tune::Config& config);

tune::Alternatives alternatives_to(const tune::Config& config, const Attention& call,
                                   int multiprocessors);
tune::Alternatives alternatives_to(const tune::Config& config, const Attention& call,
                                   const Backward& backward);

}  // namespace foveate::cuda
