#include "src/cuda/modules.h"

#include <future>
#include <vector>

#include "kernels/params/planner.h"
#include "kernels/params/screen.h"
#include "src/codegen/functor.h"
#include "src/common/lru_cache.h"
#include "src/cuda/family.h"
#include "src/cuda/instances.h"
#include "src/cuda/narrowing.h"
#include "src/cuda/shapes.h"

namespace foveate::cuda {
namespace {

constexpr const char* kUtilitySource = "#include \"kernels/utility/kernels.cuh\"\n";

std::string planner_source(const Program& mask) {
  return instance("kernels/plan/bounds.cuh", emit_functor(mask, "Mask", true),
                  "kernels/plan/kernels.cuh");
}

std::string screen_source(const Program& mask) {
  return instance("kernels/params/screen.h", emit_functor(mask, "Mask", false),
                  "kernels/plan/screen.cuh");
}

std::string narrowing_source(DType dtype, const NarrowingShape& shape) {
  return instance("kernels/params/narrowing.h", element(dtype) + definition_of(shape),
                  "kernels/narrowing/kernels.cuh");
}

template <class Shape>
std::string definitions_of(const Shape& shape, const Programs& programs, DType dtype) {
  const Program* dropout = programs.dropout.program;
  return concat(
      element(dtype), definition_of(shape), "\n",
      shape.selects() ? "using Mask = Lists;\n"
                      : emit_functor(*programs.mask.program, "Mask", false),
      "\n", emit_functor(*programs.score.program, "Score", false, dtype == DType::kFloat32), "\n",
      dropout != nullptr ? emit_functor(*dropout, "Dropout", false)
                         : "using Dropout = Mask;  // Unused.\n");
}

std::string source_of(const ForwardProblem& problem, const ForwardShape& shape) {
  return instance("kernels/params/forward.h",
                  definitions_of(shape, problem.programs, problem.dtype),
                  problem.family->forward.header());
}

std::string source_of(const BackwardProblem& problem, const BackwardShape& shape) {
  return instance("kernels/params/backward.h",
                  definitions_of(shape, problem.programs_by(shape.by_key()), problem.dtype),
                  problem.family->backward.header());
}

template <class Problem, class Shape>
std::string key_with(const Programs& programs, const Problem& problem,
                     const std::vector<Shape>& shapes, const tune::Config& config) {
  return key_of(problem.target, programs.mask.id, programs.score.id, programs.dropout.id) +
         module_key<Shape>(problem.target, *problem.family, problem.dtype, shapes, config);
}

// Compiles shapes until one barely spills, and fills in the module's shape, source and resources.
template <class Module, class Problem, class Shape>
const jit::Binary& compile_best(const Problem& problem, const std::vector<Shape>& shapes,
                                const tune::Config& config, const char* kernel, Module& best) {
  // A few spills outside the main loop cost less than a smaller tile, which must halve them.
  constexpr int kTolerableSpill = 128;
  constexpr std::size_t kAttempts = 3;
  const jit::Binary* binary = nullptr;
  for (std::size_t attempt = 0; attempt < std::min(shapes.size(), kAttempts); ++attempt) {
    const std::string source = source_of(problem, shapes[attempt]);
    const jit::Binary& compiled =
        jit::compile(source, problem.target.arch, config.compiler_flags());
    const jit::Resources resources = jit::resources_of(compiled, kernel);
    const bool barely_spills = resources.spilled_bytes <= kTolerableSpill;
    if (binary == nullptr || barely_spills ||
        2 * resources.spilled_bytes <= best.resources.spilled_bytes) {
      best.shape = shapes[attempt], best.source = source, best.resources = resources;
      binary = &compiled;
    }
    if (barely_spills) break;
  }
  if (binary == nullptr) throw std::logic_error("no configuration fits");
  return *binary;
}

std::shared_ptr<const ForwardModule> build_forward(const ForwardProblem& problem,
                                                   const std::vector<ForwardShape>& shapes,
                                                   const tune::Config& config) {
  auto module = std::make_shared<ForwardModule>();
  const Target& target = problem.target;
  const jit::Binary& binary = compile_best(problem, shapes, config, "foveate_forward", *module);
  if (module->shape.trades_registers()) {
    check_registers(module->resources, module->shape.threads(), module->shape.blocks_per_sm);
  }
  module->forward = kernel_of(target, binary, "foveate_forward", module->shape.threads(),
                              module->shape.shared_bytes());
  module->forward.cluster = module->shape.cluster;
  module->combine = kernel_of(target, binary, "foveate_combine", kCombineThreads);
  return module;
}

// Copies of the rows are worth no spill in the loop. The producer's warps have a few anyway.
const jit::Binary& compile_backward(const BackwardProblem& problem,
                                    const std::vector<BackwardShape>& shapes,
                                    const tune::Config& config, BackwardModule& best) {
  constexpr int kSpillOfProducer = 16;
  constexpr const char* kKernel = "foveate_backward";
  if (const BackwardShape copying = with_copies(shapes.at(0)); copying.copied_columns > 0) {
    const jit::Binary& binary = compile_best(problem, std::vector{copying}, config, kKernel, best);
    const jit::Resources& used = best.resources;
    if (used.spilled_bytes <= kSpillOfProducer && !used.serialized_matmuls) return binary;
  }
  return compile_best(problem, shapes, config, kKernel, best);
}

std::shared_ptr<const BackwardModule> build_backward(const BackwardProblem& problem,
                                                     const std::vector<BackwardShape>& shapes,
                                                     const tune::Config& config) {
  auto module = std::make_shared<BackwardModule>();
  const Target& target = problem.target;
  const jit::Binary& binary = compile_backward(problem, shapes, config, *module);
  if (problem.family->backward.trades_registers()) {
    check_registers(module->resources, module->shape.threads(), module->shape.blocks_per_sm());
  }
  std::optional<jit::DeviceScope> scope;  // This runs on a thread of its own.
  if (target.device != kCpu) scope.emplace(target.device);
  module->kernel = kernel_of(target, binary, "foveate_backward", module->shape.threads(),
                             module->shape.shared_bytes());
  module->row_terms = kernel_of(target, binary, "foveate_row_terms", kHelperWarps * 32);
  module->finish_query = kernel_of(target, binary, "foveate_finish_query", kHelperWarps * 32);
  if (module->shape.relays) {
    module->begin_relay = kernel_of(target, binary, "foveate_begin_relay", kHelperWarps * 32);
  }
  if (module->shape.stores_scores()) {
    module->query_from_scores =
        kernel_of(target, binary, "foveate_query_from_scores", FromScoresShape::kThreads,
                  FromScoresShape{module->shape.head_size}.shared_bytes());
  }
  module->merge = kernel_of(target, binary, "foveate_merge", kMergeThreads);
  return module;
}

}  // namespace

std::shared_ptr<const PlannerModule> planner_module(const Target& target, const Program& mask) {
  static auto& modules = *new LruCache<PlannerModule>(kModulesKept);
  return modules.get(key_of(target, mask.id), [&] {
    const jit::Binary& binary = jit::compile(planner_source(mask), target.arch);
    const auto kernel = [&](const char* name) {
      return kernel_of(target, binary, name, kPlannerThreads);
    };
    return std::make_shared<PlannerModule>(PlannerModule{
        kernel("foveate_bound"), kernel("foveate_coarsen"), kernel("foveate_classify"),
        kernel("foveate_refine"), kernel("foveate_remember")});
  });
}

std::shared_ptr<const jit::Kernel> screen_kernel(const Target& target, const Program& mask) {
  static auto& kernels = *new LruCache<jit::Kernel>(kModulesKept);
  return kernels.get(key_of(target, mask.id), [&] {
    return std::make_shared<jit::Kernel>(kernel_of(
        target, jit::compile(screen_source(mask), target.arch), "foveate_screen", kScreenThreads));
  });
}

std::shared_ptr<const UtilityModule> utility_module(const Target& target) {
  static auto& modules = *new LruCache<UtilityModule>(kModulesKept);
  return modules.get(key_of(target), [&] {
    const jit::Binary& binary = jit::compile(kUtilitySource, target.arch);
    const auto kernel = [&](const char* name) {
      return kernel_of(target, binary, name, kUtilityWarps * 32);
    };
    return std::make_shared<UtilityModule>(UtilityModule{
        kernel("foveate_tabulate"), kernel("foveate_transpose"), kernel("foveate_list"),
        kernel("foveate_repack"), kernel("foveate_total"), kernel("foveate_balance"),
        kernel("foveate_segment"), kernel("foveate_any_positive")});
  });
}

std::shared_ptr<const NarrowingModule> narrowing_module(const Target& target, DType dtype,
                                                        const NarrowingShape& shape) {
  static auto& modules = *new LruCache<NarrowingModule>(kModulesKept);
  std::string key = key_of(target, dtype);
  append_fields(key, shape);
  return modules.get(key, [&] {
    const jit::Binary& binary = jit::compile(narrowing_source(dtype, shape), target.arch);
    return std::make_shared<NarrowingModule>(
        NarrowingModule{shape, kernel_of(target, binary, "foveate_sample_keys", kSampledKeys * 32),
                        kernel_of(target, binary, "foveate_narrow_keys", shape.tile_threads()),
                        kernel_of(target, binary, "foveate_narrow_queries", kQueryThreads)});
  });
}

std::shared_ptr<const ForwardModule> forward_module(const ForwardProblem& problem,
                                                    const std::vector<ForwardShape>& shapes,
                                                    const tune::Config& config) {
  static auto& modules = *new LruCache<ForwardModule>(kModulesKept);
  const Target& target = problem.target;
  return modules.get(key_with(problem.programs, problem, shapes, config), [&] {
    const auto in_background = [&](const std::string& source) {
      return std::async(std::launch::async,
                        [&target, source] { jit::compile(source, target.arch); });
    };
    std::vector<std::future<void>> others;
    const Program& mask = *problem.programs.mask.program;
    if (mask.graph[mask.result].op != Op::kConstant || problem.masked()) {
      others.push_back(in_background(planner_source(mask)));
    }
    if (problem.may_hide_pages) others.push_back(in_background(screen_source(mask)));
    if (problem.eight_bits && !shapes.empty()) {
      others.push_back(
          in_background(narrowing_source(problem.dtype, narrowing_for(problem, shapes.front()))));
    }
    others.push_back(in_background(kUtilitySource));
    auto module = build_forward(problem, shapes, config);
    for (std::future<void>& other : others) other.get();
    return module;
  });
}

std::shared_ptr<const BackwardModules> backward_modules(
    const BackwardProblem& problem, const std::vector<std::vector<BackwardShape>>& passes,
    const tune::Config& config) {
  static auto& cache = *new LruCache<BackwardModules>(kModulesKept);
  std::string key;
  for (const std::vector<BackwardShape>& shapes : passes) {
    key += key_with(problem.programs_by(shapes.at(0).by_key()), problem, shapes, config);
  }
  return cache.get(key, [&] {
    std::vector<std::future<std::shared_ptr<const BackwardModule>>> building;
    building.reserve(passes.size());
    for (const std::vector<BackwardShape>& shapes : passes) {
      building.push_back(std::async(std::launch::async, [&] {
        return build_backward(problem, shapes, shapes[0].makes_rows() ? config : tune::Config{});
      }));
    }
    if (problem.masked()) {
      jit::compile(planner_source(*problem.by_key.mask.program), problem.target.arch);
    }
    auto modules = std::make_shared<BackwardModules>(building.back().get());
    building.pop_back();
    for (auto& module : building) modules->passes.push_back(module.get());
    return modules;
  });
}

}  // namespace foveate::cuda
