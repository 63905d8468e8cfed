// The attention kernels' configurations: which fit on the chip, and which the rules choose.
#pragma once

#include <string>
#include <vector>

#include "src/common/dtype.h"
#include "src/cuda/target.h"
#include "src/plan/work.h"
#include "src/tune/choice.h"

namespace foveate::cuda {

// Hopper's own kernels take 16 bits, head sizes up to 256, and pages that TMA can copy in pieces.
inline bool is_portable(const Attention& call, const Target& target) {
  return target.needs_portable(call.query.dtype) || call.page_size() % kLeastPieceRows != 0 ||
         std::max(call.head_size(), call.value_size()) > 256;
}

// The portable path's warps for results of this many columns, which must fit their registers.
inline WarpGrid warps_for(DType dtype, int columns, int down, int strips = 1) {
  const int bytes = size_of(dtype);
  return {down, strips, ceil_div(columns * bytes, 512), bytes};
}

// Each of them may have all the registers that a thread can.
constexpr int kMostPortableThreads = 256;
inline int portable_blocks_per_sm(const Target& target, int threads, int shared_bytes) {
  const int by_memory =
      (target.shared_bytes + kReservedBytesPerBlock) / (shared_bytes + kReservedBytesPerBlock);
  return std::max(1, std::min(kMostPortableThreads / threads, by_memory));
}

// Such as "128x128-s2-regs": the tile, the stages, where the query is kept, and then any number of
// blocks that share a multiprocessor. On the portable path, the tile and its warps: "128x64-w4".
std::string name_of(const ForwardShape& shape);
// Such as "dkv-128x64-s3", or "dkv-128x64-w8-s2". A kernel of the backward pass joins those of its
// launches with " + ".
std::string name_of(const BackwardShape& shape);
bool names_backward(std::string_view config);

std::vector<std::string> feasible_kernels(const Attention& call, const Target& target);
std::vector<std::string> feasible_kernels(const Attention& call, const Backward& backward,
                                          const Target& target);

// The kernel that `config` names; or the best, then smaller ones in case the user's functions
// spill.
std::vector<ForwardShape> shapes_to_try(const Attention& call, const tune::Config& config,
                                        const Target& target);
// For each launch of the backward pass, the same.
std::vector<std::vector<BackwardShape>> passes_to_try(const Attention& call,
                                                      const Backward& backward,
                                                      const tune::Config& config,
                                                      const Target& target);
// For the launch that sums the doubtful rows. It has nothing to do in most calls, so is not tuned.
std::vector<BackwardShape> sums_to_try(const Attention& call, const Backward& backward,
                                       const Target& target);

tune::Alternatives alternatives_to(const tune::Config& config, const Attention& call,
                                   const Target& target);
tune::Alternatives alternatives_to(const tune::Config& config, const Attention& call,
                                   const Backward& backward, const Target& target);

}  // namespace foveate::cuda
