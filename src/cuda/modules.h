// Each family of kernels: its generated source, compiled and loaded.
#pragma once

#include <memory>
#include <string>

#include "src/cuda/target.h"
#include "src/jit/binary.h"
#include "src/jit/driver.h"
#include "src/plan/work.h"
#include "src/tune/config.h"

namespace foveate::cuda {

struct PlannerModule {
  jit::Kernel bound, coarsen, classify, refine, remember;
};
std::shared_ptr<const PlannerModule> planner_module(const Target& target, const Program& mask);

std::shared_ptr<const jit::Kernel> screen_kernel(const Target& target, const Program& mask);

struct UtilityModule {
  jit::Kernel tabulate, transpose, list, repack, total, balance, segment, any_positive;
};
constexpr int kUtilityWarps = 8;
std::shared_ptr<const UtilityModule> utility_module(const Target& target);

struct ForwardModule {
  ForwardShape shape;
  std::string source;
  jit::Resources resources;
  jit::Kernel forward, combine;
};
// On a miss, it compiles whatever else the call may need at the same time.
std::shared_ptr<const ForwardModule> forward_module(const Target& target, const Attention& call,
                                                    const tune::Config& config);

struct BackwardModule {
  BackwardShape shape;
  std::string source;
  jit::Resources resources;
  jit::Kernel kernel, row_terms, finish_query, merge;
};
struct BackwardModules {
  std::shared_ptr<const BackwardModule> sums;  // It has `row_terms`, and the others the last two.
  std::vector<std::shared_ptr<const BackwardModule>> passes;
};
// On a miss they compile side by side.
std::shared_ptr<const BackwardModules> backward_modules(const Target& target, const Attention& call,
                                                        const Backward& backward,
                                                        const tune::Config& config);

}  // namespace foveate::cuda
