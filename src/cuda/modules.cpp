#include "src/cuda/modules.h"

#include <future>
#include <vector>

#include "kernels/params/planner.h"
#include "src/codegen/functor.h"
#include "src/common/lru_cache.h"
#include "src/cuda/configs.h"
#include "src/cuda/instances.h"

namespace foveate::cuda {
namespace {

constexpr const char* kUtilitySource = "#include \"kernels/utility/kernels.cuh\"\n";

std::string planner_source(const Program& mask) {
  return instance("kernels/plan/bounds.cuh", emit_functor(mask, "Mask", true),
                  "kernels/plan/kernels.cuh");
}

std::string screen_source(const Program& mask) {
  return instance("kernels/params/paging.h", emit_functor(mask, "Mask", false),
                  "kernels/plan/screen.cuh");
}

std::string functors(const BoundFunction& mask, const BoundFunction& score,
                     const std::optional<BoundFunction>& dropout, DType dtype) {
  return concat(emit_functor(*mask.program, "Mask", false), "\n",
                emit_functor(*score.program, "Score", false, dtype == DType::kFloat32), "\n",
                dropout ? emit_functor(*dropout->program, "Dropout", false)
                        : "using Dropout = Mask;  // Unused.\n");
}

std::string backward_source(const Attention& call, const Backward& backward,
                            const BackwardShape& shape) {
  const Backward::Side& side = backward.side(shape.by_key());
  const std::string definitions =
      concat("using Element = ", cuda_type(call.query.dtype),
             ";\nconstexpr BackwardShape kShape{\n    .pass = Pass{", static_cast<int>(shape.pass),
             "}, .warpgroups = ", shape.warpgroups, ", .tile_columns = ", shape.tile_columns,
             ", .run_columns = ", shape.run_columns, ", .line = ", shape.line,
             ",\n    .stages = ", shape.stages, ", .head_size = ", shape.head_size,
             ", .value_size = ", shape.value_size, ",\n    .plain_score = ", shape.plain_score,
             ", .drops = ", shape.drops, ", .exact_sums = ", shape.exact_sums,
             ", .aligned_output = ", shape.aligned_output, ", .warps = ", source_of(shape.warps),
             "};\n\n", functors(side.mask, side.score, side.dropout, call.query.dtype));
  return instance(
      "kernels/params/backward.h", definitions,
      shape.warps.portable() ? "kernels/portable/backward.cuh" : "kernels/backward/kernel.cuh");
}

std::string forward_source(const Attention& call, const ForwardShape& shape) {
  const std::string definitions =
      concat(std::boolalpha, "using Element = ", cuda_type(call.query.dtype),
             ";\nconstexpr ForwardShape kShape{\n    .warpgroups = ", shape.warpgroups,
             ", .tile_keys = ", shape.tile_keys, ", .stages = ", shape.stages,
             ", .query_in_registers = ", shape.query_in_registers,
             ",\n    .blocks_per_sm = ", shape.blocks_per_sm, ", .head_size = ", shape.head_size,
             ", .value_size = ", shape.value_size, ", .aligned_output = ", shape.aligned_output,
             ", .drops = ", shape.drops, ",\n    .run_keys = ", shape.run_keys,
             ", .pooled_keys = ", shape.pooled_keys, ", .line = ", shape.line,
             ", .page_size = ", shape.page_size, ", .warps = ", source_of(shape.warps),
             ", .cluster = ", shape.cluster, "};\n\n",
             functors(call.mask, call.score, call.dropout, call.query.dtype));
  return instance(
      "kernels/params/forward.h", definitions,
      shape.warps.portable() ? "kernels/portable/forward.cuh" : "kernels/forward/kernel.cuh");
}

// Compiles shapes until one barely spills, and fills in the module's shape, source and resources.
template <class Module, class Shape, class SourceOf>
const jit::Binary& compile_best(const Target& target, const std::vector<Shape>& shapes,
                                const tune::Config& config, const char* kernel, SourceOf source_for,
                                Module& best) {
  // A few spills outside the main loop cost less than a smaller tile, which must halve them.
  constexpr int kTolerableSpill = 128;
  constexpr std::size_t kAttempts = 3;
  const jit::Binary* binary = nullptr;
  for (std::size_t attempt = 0; attempt < std::min(shapes.size(), kAttempts); ++attempt) {
    const std::string source = source_for(shapes[attempt]);
    const jit::Binary& compiled = jit::compile(source, target.arch, config.compiler_flags());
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

std::shared_ptr<const ForwardModule> build_forward(const Target& target, const Attention& call,
                                                   const std::vector<ForwardShape>& shapes,
                                                   const tune::Config& config) {
  auto module = std::make_shared<ForwardModule>();
  const jit::Binary& binary = compile_best(
      target, shapes, config, "foveate_forward",
      [&](const ForwardShape& shape) { return forward_source(call, shape); }, *module);
  if (module->shape.trades_registers()) {
    check_registers(module->resources, module->shape.threads(), module->shape.blocks_per_sm);
  }
  module->forward = kernel_of(target, binary, "foveate_forward", module->shape.threads(),
                              module->shape.shared_bytes());
  module->forward.cluster = module->shape.cluster;
  module->combine = kernel_of(target, binary, "foveate_combine", kCombineThreads);
  return module;
}

std::shared_ptr<const BackwardModule> build_backward(const Target& target, const Attention& call,
                                                     const Backward& backward,
                                                     const std::vector<BackwardShape>& shapes,
                                                     const tune::Config& config) {
  auto module = std::make_shared<BackwardModule>();
  const jit::Binary& binary = compile_best(
      target, shapes, config, "foveate_backward",
      [&](const BackwardShape& shape) { return backward_source(call, backward, shape); }, *module);
  if (!module->shape.warps.portable()) {
    check_registers(module->resources, module->shape.threads(), module->shape.blocks_per_sm());
  }
  std::optional<jit::DeviceScope> scope;  // This runs on a thread of its own.
  if (target.device != kCpu) scope.emplace(target.device);
  module->kernel = kernel_of(target, binary, "foveate_backward", module->shape.threads(),
                             module->shape.shared_bytes());
  module->row_terms = kernel_of(target, binary, "foveate_row_terms", kRowTermsThreads);
  module->finish_query = kernel_of(target, binary, "foveate_finish_query", 128);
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

std::shared_ptr<const ForwardModule> forward_module(const Target& target, const Attention& call,
                                                    const tune::Config& config) {
  static auto& modules = *new LruCache<ForwardModule>(kModulesKept);
  const std::vector<ForwardShape> shapes = shapes_to_try(call, config, target);
  const ForwardShape& first = shapes.front();
  const std::string key = key_of(
      target, call.mask.program->id, call.score.program->id, call.query.dtype, shapes.size(),
      first.warpgroups, first.tile_keys, first.stages, first.query_in_registers,
      first.blocks_per_sm, first.head_size, first.value_size, first.aligned_output, first.run_keys,
      first.pooled_keys, first.line, first.page_size, first.warps, first.cluster,
      config.max_registers, config.register_usage, call.dropout ? call.dropout->program->id : 0);
  return modules.get(key, [&] {
    const auto in_background = [&](const std::string& source) {
      return std::async(std::launch::async,
                        [&target, source] { jit::compile(source, target.arch); });
    };
    std::vector<std::future<void>> others;
    const Program& mask = *call.mask.program;
    if (mask.graph[mask.result].op != Op::kConstant || call.masked()) {
      others.push_back(in_background(planner_source(mask)));
    }
    if (call.paging.may_hide_pages) others.push_back(in_background(screen_source(mask)));
    others.push_back(in_background(kUtilitySource));
    auto module = build_forward(target, call, shapes, config);
    for (std::future<void>& other : others) other.get();
    return module;
  });
}

std::shared_ptr<const BackwardModules> backward_modules(const Target& target, const Attention& call,
                                                        const Backward& backward,
                                                        const tune::Config& config) {
  static auto& cache = *new LruCache<BackwardModules>(kModulesKept);
  auto passes = passes_to_try(call, backward, config, target);
  passes.push_back(sums_to_try(call, backward, target));
  std::string key = key_of(target, config.max_registers, config.register_usage);
  for (const std::vector<BackwardShape>& shapes : passes) {
    const Backward::Side& side = backward.side(shapes.at(0).by_key());
    key += key_of(target, call.query.dtype, shapes.size(), shapes[0], side.mask.program->id,
                  side.score.program->id, side.dropout ? side.dropout->program->id : 0);
  }
  return cache.get(key, [&] {
    std::vector<std::future<std::shared_ptr<const BackwardModule>>> building;
    building.reserve(passes.size());
    for (const std::vector<BackwardShape>& shapes : passes) {
      building.push_back(std::async(std::launch::async, [&] {
        return build_backward(target, call, backward, shapes,
                              shapes[0].sums_rows() ? tune::Config{} : config);
      }));
    }
    if (call.masked()) jit::compile(planner_source(*backward.by_key.mask.program), target.arch);
    auto modules = std::make_shared<BackwardModules>(building.back().get());
    building.pop_back();
    for (auto& module : building) modules->passes.push_back(module.get());
    return modules;
  });
}

}  // namespace foveate::cuda
