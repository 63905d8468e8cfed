#include "src/cuda/backend.h"

#include <optional>
#include <utility>
#include <vector>

#include "foveate/error.h"
#include "src/cuda/backward.h"
#include "src/cuda/configs.h"
#include "src/cuda/forward.h"
#include "src/cuda/planner.h"
#include "src/cuda/tuning_keys.h"

namespace foveate::cuda {
namespace {

// A pin holds the forward pass's configuration, the backward pass's, or both with ";" between them.
std::string_view pinned_for(const Attention& call, bool backward) {
  std::string_view found;
  for (const std::string_view part : split(call.config, ';')) {
    if (names_backward(part) != backward) continue;
    if (!found.empty()) {
      throw ValueError(concat(R"(kernel_options["config"] is ")", call.config,
                              "\" but must pin each pass once at most"));
    }
    found = part;
  }
  return found;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Context& context, Target target)
      : queue_{context, std::move(target), jit::Stream(context.stream)} {
    if (queue_.target.device != kCpu) scope_.emplace(queue_.target.device);
  }

  void tabulate(const TabulateParams& params) override {
    queue_.launch_utility(&UtilityModule::tabulate, params.tiling.rows(), params);
  }

  std::vector<TileWord> classify(const BoundFunction& mask, const Tiling& tiling) override {
    std::vector<TileWord> words(word_count(tiling));
    queue_.stream.read(words.data(), build_plan(mask, tiling).words,
                       words.size() * sizeof(TileWord));
    return words;
  }

  void flag_any_kept(const BoundFunction& mask, const Tiling& tiling, Alarm alarm,
                     Fault fault) override {
    flag_any_positive({build_plan(mask, tiling).kept_tiles, tiling.rows(), alarm, fault, 0});
  }

  void flag_any_positive(const AnyPositiveParams& params) override {
    queue_.launch_utility(&UtilityModule::any_positive, ceil_div<i64>(params.count, 32), params);
  }

  void zero(void* memory, std::size_t bytes) override { queue_.stream.zero(memory, bytes); }

  void write_lists(const BoundFunction& mask, const Tiling& tiling,
                   std::span<ListParams> lists) override {
    const i64 squares =
        tiling.slices() * tiling.words_per_row() * tiling.transposed().words_per_row();
    const TransposeParams both{squares > 0 ? build_plan(mask, tiling) : Plan{tiling},
                               queue_.allocate<TileWord>(word_count(tiling.transposed()))};
    queue_.launch_utility(&UtilityModule::transpose, squares, both);
    for (ListParams& list : lists) {
      list.plan.words = list.by_key ? both.transposed : both.plan.words;
      queue_.launch_utility(&UtilityModule::list, list.plan.tiling.rows(), list);
    }
  }

  void write_bits(const BoundFunction& mask, const MaskBits& bits) override {
    Planner(mask, bits.plan.tiling).write_bits(queue_, bits);
  }

  void write_segments(const SegmentParams& params) override {
    constexpr i64 kEntriesPerLane = 4;
    const i64 lanes = std::max(params.count(), params.entries_to_check() / kEntriesPerLane);
    queue_.launch_utility(&UtilityModule::segment, lanes / 32 + 1, params);
  }

  void prepare(const Attention& call) override {
    const Target& target = queue_.target;
    choice_ = tune::choose(
        queue_.context, target.device, pinned_for(call, false), tuning_key(call, target),
        [&](const tune::Config& config) {
          return name_of((module_ = forward_module(target, call, config))->shape);
        },
        [&](const tune::Config& config) { return alternatives_to(config, call, target); });
  }

  void attend(const Attention& call) override {
    launch_forward(queue_, *module_, choice_.config, call);
  }

  Explanation describe(const Attention& call) override {
    const ForwardShape& shape = module_->shape;
    const Schedule schedule = schedule_for(queue_.target, call, shape, choice_.config);
    return {.backend = path_of(call),
            .config = name_of(choice_.config),
            .configs = feasible_kernels(call, queue_.target),
            .tile_queries = shape.tile_queries(),
            .tile_keys = shape.run_keys,
            .packed_heads = schedule.packed_heads,
            .splits = schedule.splits,
            .registers = shape.trades_registers() ? shape.consumer_registers()
                                                  : module_->resources.registers,
            .spilled_bytes = module_->resources.spilled_bytes,
            .shared_bytes = shape.shared_bytes(),
            .serialized_matmuls = module_->resources.serialized_matmuls,
            .source = module_->source,
            .grid_line = shape.line,
            .why_config = choice_.why};
  }

  void differentiate(const Attention& call, const Backward& backward) override {
    const auto modules = prepare(call, backward);
    if (!tune::is_survey(queue_.context)) {
      launch_backward(queue_, *modules, choice_.config, call, backward);
    }
  }

  Explanation describe(const Attention& call, const Backward& backward) override {
    const auto [sums, modules] = *prepare(call, backward);
    Explanation found{.backend = path_of(call),
                      .config = name_of(choice_.config),
                      .configs = feasible_kernels(call, backward, queue_.target),
                      .serialized_matmuls = sums->resources.serialized_matmuls,
                      .why_config = choice_.why};
    for (const auto& module : modules) {
      const BackwardShape& shape = module->shape;
      const auto [schedule, why_unsplit] = schedule_pass(
          call, backward, shape, queue_.target.multiprocessors * shape.blocks_per_sm(),
          queue_.target.cache_bytes, {choice_.config.splits, choice_.config.group});
      if (module == modules.front()) {  // The keys' pass is the first.
        found.splits = std::clamp(schedule.parts, schedule.tail_splits, kMostPieces);
        found.why_unsplit = why_unsplit == nullptr ? "" : why_unsplit;
      }
      // The queries' pass is the last.
      found.tile_queries = shape.tile_rows(), found.tile_keys = shape.run_columns;
      found.grid_line = shape.line;
      found.registers =
          shape.warps.portable() ? module->resources.registers : shape.consumer_registers();
      found.spilled_bytes = std::max(found.spilled_bytes, module->resources.spilled_bytes);
      found.shared_bytes = std::max(found.shared_bytes, shape.shared_bytes());
      found.serialized_matmuls |= module->resources.serialized_matmuls;
      found.source += module->source;
    }
    return found;
  }

 private:
  const char* path_of(const Attention& call) const {
    return is_portable(call, queue_.target) ? "portable" : "hopper";
  }

  std::shared_ptr<const BackwardModules> prepare(const Attention& call, const Backward& backward) {
    std::shared_ptr<const BackwardModules> modules;
    const auto build = [&](const tune::Config& config) {
      if (config.splits > 1) {
        throw ValueError(
            concat("splits is ", config.splits, " but must be 1 for the backward pass"));
      }
      modules = backward_modules(queue_.target, call, backward, config);
      std::string name;
      for (const auto& module : modules->passes) {
        name += (name.empty() ? "" : " + ") + name_of(module->shape);
      }
      return name;
    };
    choice_ = tune::choose(queue_.context, queue_.target.device, pinned_for(call, true),
                           tuning_key(call, backward, queue_.target), build,
                           [&](const tune::Config& config) {
                             return alternatives_to(config, call, backward, queue_.target);
                           });
    return modules;
  }

  Plan build_plan(const BoundFunction& mask, const Tiling& tiling) const {
    const Planner planner(mask, tiling);
    auto* memory = queue_.allocate<std::byte>(planner.bytes());
    planner.build(queue_, memory);
    return planner.plan_in(memory);
  }

  Queue queue_;
  std::optional<jit::DeviceScope> scope_;
  std::shared_ptr<const ForwardModule> module_;
  tune::Choice choice_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Context& context) {
  return std::make_unique<CudaBackend>(context, target_of(context.device, context.stream));
}

std::unique_ptr<Backend> make_compiler(const Context& context, const std::string& arch) {
  return std::make_unique<CudaBackend>(context, target_named(arch));
}

}  // namespace foveate::cuda
