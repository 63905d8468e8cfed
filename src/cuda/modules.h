// Attention's kernels and their helpers: the generated source, compiled and loaded.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "src/cuda/problems.h"
#include "src/jit/binary.h"
#include "src/jit/driver.h"
#include "src/tune/config.h"

namespace foveate::cuda {

// A cap that is worth a try: a multiprocessor then holds that many, not two.
constexpr int kRegistersForThreeWarpgroups = 168;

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

struct NarrowingModule {
  NarrowingShape shape;
  jit::Kernel sample, keys, queries;
};
std::shared_ptr<const NarrowingModule> narrowing_module(const Target& target, DType dtype,
                                                        const NarrowingShape& shape);

struct ForwardModule {
  ForwardShape shape;
  std::string source;
  jit::Resources resources;
  jit::Kernel forward, combine;
};
// The first of `shapes` that barely spills. On a miss, it compiles whatever else the call may need
// at the same time.
std::shared_ptr<const ForwardModule> forward_module(const ForwardProblem& problem,
                                                    const std::vector<ForwardShape>& shapes,
                                                    const tune::Config& config);

struct BackwardModule {
  BackwardShape shape;
  std::string source;
  jit::Resources resources;
  jit::Kernel kernel, row_terms, begin_relay, finish_query, query_from_scores, merge;
};
struct BackwardModules {
  std::shared_ptr<const BackwardModule> sums;  // It has `row_terms`, and the others the rest.
  std::vector<std::shared_ptr<const BackwardModule>> passes;
};
// The same for each of `passes`, of which the sums are the last. They compile side by side.
std::shared_ptr<const BackwardModules> backward_modules(
    const BackwardProblem& problem, const std::vector<std::vector<BackwardShape>>& passes,
    const tune::Config& config);

// Of several, an explanation has the worst resources and all sources.
template <class Module>
void add_kernel(const Module& module, Explanation& to) {
  to.spilled_bytes = std::max(to.spilled_bytes, module.resources.spilled_bytes);
  to.shared_bytes = std::max(to.shared_bytes, module.shape.shared_bytes());
  to.serialized_matmuls |= module.resources.serialized_matmuls;
  to.source += module.source;
}

}  // namespace foveate::cuda
