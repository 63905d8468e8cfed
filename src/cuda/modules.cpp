#include "src/cuda/modules.h"

#include <future>
#include <vector>

#include "src/codegen/functor.h"
#include "src/common/lru_cache.h"
#include "src/cuda/configs.h"
#include "src/jit/compiler.h"

namespace foveate::cuda {
namespace {

constexpr int kModulesKept = 1024;
constexpr const char* kUtilitySource = "#include \"kernels/utility/kernels.cuh\"\n";

std::string instance(std::string_view prelude, const std::string& definitions,
                     std::string_view kernels) {
  return concat("#include \"kernels/expr/functor.cuh\"\n#include \"", prelude,
                "\"\n\nnamespace foveate::instance {\n\n", definitions,
                "\n}  // namespace foveate::instance\n\n#include \"", kernels, "\"\n");
}

std::string planner_source(const Program& mask) {
  return instance("kernels/plan/bounds.cuh", emit_functor(mask, "Mask", true),
                  "kernels/plan/kernels.cuh");
}

std::string forward_source(const Attention& call, const ForwardShape& shape) {
  const std::string definitions =
      concat(std::boolalpha, "using Element = ", cuda_type(call.query.dtype),
             ";\nconstexpr ForwardShape kShape{\n    .warpgroups = ", shape.warpgroups,
             ", .tile_keys = ", shape.tile_keys, ", .stages = ", shape.stages,
             ", .query_in_registers = ", shape.query_in_registers,
             ",\n    .blocks_per_sm = ", shape.blocks_per_sm, ", .head_size = ", shape.head_size,
             ", .value_size = ", shape.value_size, ", .aligned_output = ", shape.aligned_output,
             "};\n\n", emit_functor(*call.mask.program, "Mask", false), "\n",
             emit_functor(*call.score.program, "Score", false));
  return instance("kernels/params/forward.h", definitions, "kernels/forward/kernel.cuh");
}

template <class... Parts>
std::string key_of(const Target& target, const Parts&... parts) {
  std::string key = target.arch;
  append_bytes(key, &target.device);
  (append_bytes(key, &parts), ...);
  return key;
}

jit::Kernel kernel_of(const Target& target, const jit::Binary& binary, const char* name,
                      int threads, int shared_bytes = 0) {
  if (target.device == kCpu) return {};
  return jit::find_kernel(jit::module_of(binary, target.device), name, threads, shared_bytes);
}

std::shared_ptr<const ForwardModule> build_forward(const Target& target, const Attention& call,
                                                   const std::vector<ForwardShape>& shapes) {
  // A few spills outside the main loop cost less than a smaller tile.
  constexpr int kTolerableSpill = 128;
  constexpr std::size_t kAttempts = 3;
  auto best = std::make_shared<ForwardModule>();
  const jit::Binary* binary = nullptr;
  for (std::size_t attempt = 0; attempt < std::min(shapes.size(), kAttempts); ++attempt) {
    const std::string source = forward_source(call, shapes[attempt]);
    const jit::Binary& compiled = jit::compile(source, target.arch);
    const jit::Resources resources = jit::resources_of(compiled, "foveate_forward");
    if (binary == nullptr || resources.spilled_bytes < best->resources.spilled_bytes) {
      *best = {shapes[attempt], source, resources, {}, {}};
      binary = &compiled;
    }
    if (resources.spilled_bytes <= kTolerableSpill) break;
  }
  if (binary == nullptr) throw std::logic_error("no configuration fits");
  best->forward = kernel_of(target, *binary, "foveate_forward", best->shape.threads(),
                            best->shape.shared_bytes());
  best->combine = kernel_of(target, *binary, "foveate_combine", kCombineThreads);
  return best;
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
        kernel("foveate_bound"), kernel("foveate_classify"), kernel("foveate_refine")});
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
        kernel("foveate_tabulate"), kernel("foveate_list"), kernel("foveate_repack")});
  });
}

std::shared_ptr<const ForwardModule> forward_module(const Target& target, const Attention& call) {
  static auto& modules = *new LruCache<ForwardModule>(kModulesKept);
  const std::vector<ForwardShape> shapes = shapes_to_try(call, target.multiprocessors);
  const ForwardShape& first = shapes.front();
  const std::string key =
      key_of(target, call.mask.program->id, call.score.program->id, call.query.dtype, shapes.size(),
             first.warpgroups, first.tile_keys, first.stages, first.query_in_registers,
             first.blocks_per_sm, first.head_size, first.value_size, first.aligned_output);
  return modules.get(key, [&] {
    const auto in_background = [&](const std::string& source) {
      return std::async(std::launch::async,
                        [&target, source] { jit::compile(source, target.arch); });
    };
    std::vector<std::future<void>> others;
    const Program& mask = *call.mask.program;
    if (mask.graph[mask.result].op != Op::kConstant || call.masked) {
      others.push_back(in_background(planner_source(mask)));
    }
    others.push_back(in_background(kUtilitySource));
    auto module = build_forward(target, call, shapes);
    for (std::future<void>& other : others) other.get();
    return module;
  });
}

}  // namespace foveate::cuda
