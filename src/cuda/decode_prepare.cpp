#include <algorithm>
#include <future>

#include "src/codegen/functor.h"
#include "src/common/lru_cache.h"
#include "src/cuda/decode.h"
#include "src/cuda/instances.h"
#include "src/cuda/tensor_maps.h"

namespace foveate::cuda {
namespace {

// The most heads that share their keys and fit in a tile, with all their queries.
int packed_heads_of(const DecodeProblem& problem) {
  const int sharing = problem.heads_per_key_head();
  int packed = std::min(sharing, kDecodeRows / problem.longest);
  while (sharing % packed != 0) --packed;
  return packed;
}

int list_length_of(const DecodeProblem& problem) { return ceil_div(problem.capacity, kDecodeKeys); }

std::string decode_name(const DecodeShape& shape) { return "decode" + marks_of(shape); }

// All that fit on the chip: those with most blocks first, and then those with most stages.
std::vector<DecodeShape> candidates(const DecodeProblem& problem) {
  constexpr int kMostBlocks = 3, kMostStages = 4, kReservedBytes = 1024;
  // Beside the query and the output. Each quarter of a multiprocessor has registers of its own.
  constexpr int kOtherRegisters = 64, kQuarters = 4, kRegistersPerLane = 512;
  const int registers = problem.head_size / 4 + problem.value_size / 2 + kOtherRegisters;
  std::vector<DecodeShape> shapes;
  for (int blocks = problem.leaves_room ? 1 : kMostBlocks; blocks > 0; --blocks) {
    const int room = (problem.target.shared_bytes + kReservedBytes) / blocks - kReservedBytes;
    const int warps = ceil_div(blocks * kDecodeThreads / 32, kQuarters);
    if (blocks > 1 && warps * round_up(registers, 8) > kRegistersPerLane) continue;
    for (int stages = kMostStages; stages >= 2; --stages) {
      const DecodeShape shape{problem.head_size, problem.value_size, problem.e4m3_keys, stages,
                              blocks};
      if (shape.shared_bytes() <= room) shapes.push_back(shape);
    }
  }
  return shapes;
}

std::vector<std::string> feasible_kernels(const DecodeProblem& problem) {
  std::vector<std::string> names;
  for (const DecodeShape& shape : candidates(problem)) names.push_back(decode_name(shape));
  return names;
}

DecodeShape shape_for(const DecodeProblem& problem, const std::string& name) {
  // More tiles on their way gain nothing, and twice as many cost an e4m3 cache 14%.
  constexpr int kMostInFlight = 6;
  for (const DecodeShape& shape : candidates(problem)) {
    const bool by_rule = name.empty() && shape.stages * shape.blocks_per_sm <= kMostInFlight;
    if (by_rule || decode_name(shape) == name) return shape;
  }
  throw unknown_config(name, feasible_kernels(problem));
}

std::shared_ptr<const DecodeModule> decode_module(const DecodeProblem& problem,
                                                  const DecodeShape& shape,
                                                  const tune::Config& config) {
  static auto& modules = *new LruCache<DecodeModule>(kModulesKept);
  const Target& target = problem.target;
  std::string key = key_of(target, problem.mask.id, problem.score.id, problem.dtype);
  append_fields(key, shape);
  for (const std::string& flag : config.compiler_flags()) key += flag;
  return modules.get(key, [&] {
    const auto in_background = [&](const std::string& source) {
      return std::async(std::launch::async,
                        [&target, source] { return &jit::compile(source, target.arch); });
    };
    // Each has only what it needs in its source, so that other calls find it compiled.
    const Program& mask = *problem.mask.program;
    auto plan =
        in_background(instance("kernels/plan/bounds.cuh",
                               emit_functor(mask, "Mask", false) + emit_range(mask, "mask_range"),
                               "kernels/decode/plan.cuh"));
    auto merge = in_background(instance(
        "kernels/params/decode.h",
        concat(element(problem.dtype), "constexpr int kValueSize = ", problem.value_size, ";\n"),
        "kernels/decode/merge.cuh"));
    const std::string source =
        instance("kernels/params/decode.h",
                 concat(element(problem.dtype), definition_of(shape), "\n",
                        emit_functor(mask, "Mask", false), "\n",
                        emit_functor(*problem.score.program, "Score", false)),
                 "kernels/decode/kernel.cuh");
    const jit::Binary& binary = jit::compile(source, target.arch, config.compiler_flags());
    return std::make_shared<DecodeModule>(DecodeModule{
        shape, source, jit::resources_of(binary, "foveate_decode"),
        kernel_of(target, *plan.get(), "foveate_plan_decode", kCohort),
        kernel_of(target, binary, "foveate_decode", kDecodeThreads, shape.shared_bytes()),
        kernel_of(target, *merge.get(), "foveate_merge_decode", kDecodeMergeThreads)});
  });
}

// Returns how many rows they have in all.
i64 lay_out_parts(const DecodeProblem& problem, DecodeParams& params) {
  PartLayout& parts = params.parts;
  if (params.fixed_cuts) {
    const i64 pieces = ceil_div(params.list_length, DecodeParams::kShortestFixedPiece);
    parts.rows_per_request =
        static_cast<int>(std::min<i64>(DecodeParams::kFixedRows, pieces * problem.longest));
    return i64{problem.requests} * parts.rows_per_request * problem.heads;
  }
  int rows = problem.requests * problem.longest;
  if (problem.packed_rows > 0 && problem.packed_rows < rows) {
    rows = problem.packed_rows;
  } else {
    parts.rows_per_request = problem.longest;
  }
  parts.of_groups = rows * problem.heads;
  parts.of_shares = parts.of_groups * (params.shares_prefixes ? 2 : 1);
  parts.tile_rows = params.shares_prefixes ? kDecodeRows : params.packed_heads * problem.longest;
  return parts.of_shares + i64{params.shares} * params.streams * parts.tile_rows;
}

// Returns the warps that merge.
i64 lay_out_merge(const DecodeProblem& problem, DecodeParams& params) {
  // Beside long requests, the packed rows say nothing of the short ones' lengths.
  constexpr int kMostLanesIfPacked = 4, kWarpsPerMultiprocessor = 32;
  params.query_lanes = problem.packed_rows == 0
                           ? problem.longest
                           : std::min({problem.longest, kMostLanesIfPacked,
                                       ceil_div(problem.packed_rows, problem.requests)});
  const i64 rows = i64{problem.requests} * params.query_lanes * problem.heads;
  // As narrow slices as one wave of warps can take. Their width decides the order of the sums.
  constexpr int kNarrowest = 2, kFixed = 4, kWidest = 5;
  const i64 wave = i64{kWarpsPerMultiprocessor} * problem.target.multiprocessors;
  for (params.merging_shift = params.fixed_cuts ? kFixed : kNarrowest;; ++params.merging_shift) {
    params.slices = ceil_div(problem.value_size, 4 << params.merging_shift);
    const i64 warps = rows * params.slices;
    if (params.fixed_cuts || warps <= wave || params.merging_shift == kWidest) return warps;
  }
}

}  // namespace

DecodeProblem problem_of(const Target& target, const Decode& call) {
  const Requests& requests = call.launch.requests;
  const auto size = [](const TensorView& of, int axis) { return static_cast<int>(of.sizes[axis]); };
  return {.target = target,
          .mask = {call.mask.program, call.mask.program->id},
          .score = {call.score.program, call.score.program->id},
          .dtype = call.query.dtype,
          .head_size = size(call.key, 3),
          .value_size = size(call.value, 3),
          .heads = size(call.query, 1),
          .key_heads = size(call.key, 1),
          .requests = requests.count,
          .longest = call.launch.longest_short,
          .packed_rows = requests.starts != nullptr ? requests.rows : 0,
          .capacity = requests.capacity,
          .page_size = size(call.key, 2),
          .e4m3_keys = call.key.dtype == DType::kFloat8E4M3,
          .batch_invariant = call.batch_invariant,
          // Before Hopper, a stream's kernels cannot overlap.
          .leaves_room = call.beside_long && !target.arch.starts_with("sm_8"),
          .in_step = call.paged_keys.step != nullptr};
}

bool decodes(const Target& target, const Decode& call) {
  // A warp's registers hold no wider heads. With more passes over the keys, the matmuls would be
  // the bound. Steps and parts are counted in 32 bits.
  constexpr i64 kWidestHead = 256, kMostPasses = 2, kMostCounted = 1 << 30;
  const DecodeProblem problem = problem_of(target, call);
  const DecodeShape smallest{problem.head_size, problem.value_size, problem.e4m3_keys, 2, 1};
  const i64 counted = std::max<i64>(list_length_of(problem), i64{2} * kDecodeRows * problem.heads);
  return problem.dtype != DType::kFloat32 &&
         std::max(problem.head_size, problem.value_size) <= kWidestHead &&
         smallest.shared_bytes() <= target.shared_bytes && tma_can_store(call.query) &&
         tma_can_store(call.key) && tma_can_store(call.value) && tma_can_store(call.out) &&
         (problem.longest == 1 ||
          problem.heads_per_key_head() <= kMostPasses * packed_heads_of(problem)) &&
         problem.capacity <= kMostCounted && counted <= kMostCounted / problem.requests;
}

DecodeLaunch make_launch(const DecodeProblem& problem, const tune::Config& config) {
  const DecodeShape shape = shape_for(problem, config.kernel);
  DecodeLaunch launch;
  launch.module = decode_module(problem, shape, config);
  launch.config = config.with_kernel(decode_name(shape));

  DecodeParams& params = launch.params;
  params.heads_per_key_head = problem.heads_per_key_head();
  params.packed_heads = packed_heads_of(problem);
  params.streams = problem.heads / params.packed_heads;
  params.by_page_size = Divisor::of(problem.page_size);
  params.list_length = list_length_of(problem);
  const int tiles = problem.requests * params.list_length;
  const int at_once = problem.target.multiprocessors * shape.blocks_per_sm / params.streams;
  params.shares = config.splits > 0 ? config.splits : std::clamp(at_once, 1, tiles);
  params.fixed_cuts = problem.batch_invariant;
  const int fewest_rows = params.packed_heads * (problem.packed_rows > 0 ? 1 : problem.longest);
  params.leaves_room = problem.leaves_room;
  // With so few steps in a share, skipping some saves less than planning costs.
  constexpr int kStepsWorthPlanning = 4;
  const bool plans =
      params.fixed_cuts || params.leaves_room || tiles > i64{kStepsWorthPlanning} * params.shares;
  params.shares_prefixes = plans && !params.fixed_cuts && problem.requests > 1 &&
                           problem.capacity >= kLeastSharedKeys && 2 * fewest_rows <= kDecodeRows;
  launch.merging_warps = lay_out_merge(problem, params);

  ScratchLayout &planned = launch.planned, &scratch = launch.scratch;
  const i64 parts = lay_out_parts(problem, params);
  launch.plans = planned.reserve<RequestPlan>(plans ? problem.requests : 0);
  launch.members =
      planned.reserve<int>(params.shares_prefixes ? i64{problem.requests} * kDecodeRows : 0);
  launch.lists = planned.reserve<ListedTile>(plans ? tiles : 0);
  launch.own_plan = scratch.reserve<std::byte>(problem.in_step ? 0 : planned.bytes());
  launch.cuts = scratch.reserve<Cuts>(problem.requests);
  launch.statistics = scratch.reserve<float>(2 * parts);
  launch.sums = scratch.reserve<float>(parts * problem.value_size);
  return launch;
}

tune::Alternatives alternatives_to(const tune::Config& /*config*/, const DecodeProblem& problem) {
  return {.kernels = feasible_kernels(problem)};
}

Explanation describe(const DecodeLaunch& launch, const DecodeProblem& problem) {
  const DecodeModule& module = *launch.module;
  return {.backend = "decode",
          .config = name_of(launch.config),
          .configs = feasible_kernels(problem),
          .tile_queries = kDecodeRows,
          .tile_keys = kDecodeKeys,
          .packed_heads = launch.params.packed_heads,
          .splits = launch.params.shares,
          .registers = module.resources.registers,
          .spilled_bytes = module.resources.spilled_bytes,
          .shared_bytes = module.shape.shared_bytes(),
          .source = module.source,
          .why_config = launch.why_config};
}

}  // namespace foveate::cuda
