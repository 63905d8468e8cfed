#include "src/cuda/sparse_modules.h"

#include <bit>

#include "src/codegen/functor.h"
#include "src/common/lru_cache.h"
#include "src/cuda/instances.h"

namespace foveate::cuda {
namespace {

struct Entry {
  const char* name;
  int threads, shared_bytes;
  bool has_helpers = false, trades_registers = false;
};

template <class Source>
SparseModule module_for(const Target& target, const std::string& key, Entry entry,
                        const tune::Config& config, Source source) {
  static auto& modules = *new LruCache<SparseModule>(kModulesKept);
  return *modules.get(
      key + entry.name + key_of(target, config.max_registers, config.register_usage), [&] {
        const jit::Binary& binary = jit::compile(source(), target.arch, config.compiler_flags());
        const jit::Resources resources = jit::resources_of(binary, entry.name);
        if (entry.trades_registers) check_registers(resources, entry.threads, 1);
        const auto helper = [&](const char* name) {
          return entry.has_helpers ? kernel_of(target, binary, name, kGatherHelperThreads)
                                   : jit::Kernel{};
        };
        return std::make_shared<SparseModule>(SparseModule{
            resources, kernel_of(target, binary, entry.name, entry.threads, entry.shared_bytes),
            helper("foveate_prepare"), helper("foveate_finish")});
      });
}

std::string element(const std::string& type) { return concat("using Element = ", type, ";\n"); }

}  // namespace

SparseModule gather_module(const Target& target, DType dtype, const GatherShape& shape,
                           const tune::Config& config) {
  return module_for(
      target, key_of(target, dtype, shape),
      {"foveate_gather", shape.threads(), shape.shared_bytes(), true, shape.trades_registers()},
      config, [&] {
        return instance(
            "kernels/params/gather.h",
            concat(element(cuda_type(dtype)), "constexpr GatherShape kShape{.job = GatherJob{",
                   static_cast<int>(shape.job), "}, .columns = ", shape.columns,
                   ", .quantized = ", shape.quantized, ", .sums = KeySums{",
                   static_cast<int>(shape.sums), "}, .warps = ", source_of(shape.warps),
                   ", .portable_stages = ", shape.portable_stages, "};\n"),
            shape.warps.portable() ? "kernels/portable/gather.cuh" : "kernels/gather/kernel.cuh");
      });
}

SparseModule indexer_module(const Target& target, DType dtype, const IndexerShape& shape,
                            const tune::Config& config) {
  return module_for(
      target, key_of(target, dtype, shape),
      {"foveate_index", shape.threads(), shape.shared_bytes()}, config, [&] {
        return instance(
            "kernels/params/indexer.h",
            concat(
                element(dtype == DType::kFloat8E4M3 && !shape.warps.portable() ? "E4M3Pair"
                                                                               : cuda_type(dtype)),
                "constexpr IndexerShape kShape{.warpgroups = ", shape.warpgroups,
                ", .heads = ", shape.heads, ", .columns = ", shape.columns,
                ", .warps = ", source_of(shape.warps), "};\n"),
            shape.warps.portable() ? "kernels/portable/indexer.cuh" : "kernels/indexer/scores.cuh");
      });
}

SparseModule select_module(const Target& target) {
  return module_for(target, key_of(target), {"foveate_select", kSelectThreads, kSelectSharedBytes},
                    {}, [] { return "#include \"kernels/indexer/select.cuh\"\n"; });
}

SparseModule short_select_module(const Target& target) {
  return module_for(target, key_of(target), {"foveate_select_short", kShortSelectThreads, 0}, {},
                    [] { return "#include \"kernels/indexer/select_short.cuh\"\n"; });
}

SparseModule quantize_module(const Target& target, DType dtype) {
  return module_for(target, key_of(target, dtype), {"foveate_quantize", kQuantizeThreads, 0}, {},
                    [&] {
                      return instance("kernels/params/mla_cache.h", element(cuda_type(dtype)),
                                      "kernels/gather/quantize.cuh");
                    });
}

GatherShape gather_shape(const Target& target, DType dtype, i64 heads, GatherShape shape) {
  if (!target.needs_portable(dtype)) return shape;
  // More heads read each key less often. A second stage matters less.
  for (int strips = heads > kWarpRows && !shape.sums_heads() ? 2 : 1; strips > 0; --strips) {
    for (shape.portable_stages = 2; shape.portable_stages > 0; --shape.portable_stages) {
      shape.warps = {strips, 1, 4, size_of(dtype)};
      if (shape.shared_bytes() <= target.shared_bytes) return shape;
    }
  }
  throw std::logic_error("no configuration fits");
}

IndexerShape indexer_shape(const Target& target, DType dtype, i64 queries, i64 heads, i64 size) {
  const auto padded_heads = static_cast<int>(std::bit_ceil(std::max<u64>(heads, 8)));
  const auto padded = [](i64 columns) { return static_cast<int>(round_up<i64>(columns, 16)); };
  if (target.needs_portable(dtype)) {
    return {1, padded_heads, padded(size), {4, 1, 1, std::max(size_of(dtype), 2)}};
  }
  IndexerShape shape{3, padded_heads, padded(size * size_of(dtype) / 2)};
  if (queries <= shape.group_queries() || shape.stages() < 2) shape.warpgroups = 1;
  return shape;
}

std::map<std::string, jit::Resources> compile_sparse_kernels(const std::string& arch,
                                                             const std::vector<std::string>& only) {
  const Target target = target_named(arch);
  constexpr int kHeads = 64, kIndexSize = 128;
  using Compile = std::function<SparseModule()>;
  const auto gather = [&](GatherJob job, int columns, KeySums sums = KeySums::kFloat,
                          int quantized = 0, DType dtype = DType::kBFloat16) -> Compile {
    const GatherShape shape = gather_shape(target, dtype, kHeads, {job, columns, quantized, sums});
    return [&, dtype, shape] { return gather_module(target, dtype, shape); };
  };
  const auto indexer = [&](DType dtype, int queries) -> Compile {
    const IndexerShape shape = indexer_shape(target, dtype, queries, kHeads, kIndexSize);
    return [&, dtype, shape] { return indexer_module(target, dtype, shape); };
  };
  using enum GatherJob;
  const std::map<std::string, Compile> kernels{
      {"prefill", gather(kAttend, kMlaKeySize)},
      {"decode", gather(kAttend, kMlaKeySize, KeySums::kFloat, 1)},
      {"backward", gather(kDifferentiate, kMlaKeySize)},
      {"backward, measuring", gather(kDifferentiate, kMlaKeySize, KeySums::kMeasure)},
      {"backward, fixed point", gather(kDifferentiate, kMlaKeySize, KeySums::kFixed)},
      {"backward, fp32", gather(kDifferentiate, kMlaKeySize, KeySums::kFloat, 0, DType::kFloat32)},
      {"backward, row sums", gather(kSumRows, kMlaKeySize)},
      {"mean weights", gather(kSumWeights, kMlaKeySize)},
      {"index scores", gather(kSumScores, kIndexSize)},
      {"index scores, backward", gather(kDifferentiateScores, kIndexSize)},
      {"indexer, e4m3", indexer(DType::kFloat8E4M3, 4096)},
      {"indexer, bf16 decode", indexer(DType::kBFloat16, 1)},
      {"select", [&] { return select_module(target); }},
      {"select, short rows", [&] { return short_select_module(target); }},
      {"quantize", [&] { return quantize_module(target, DType::kBFloat16); }}};
  std::map<std::string, jit::Resources> found;
  for (const auto& [name, compile] : kernels) {
    if (only.empty() || std::ranges::count(only, name) > 0) found[name] = compile().resources;
  }
  return found;
}

}  // namespace foveate::cuda
