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
      {"foveate_gather", shape.threads(), shape.shared_bytes(), true, shape.warpgroups() == 2},
      config, [&] {
        return instance(
            "kernels/params/gather.h",
            concat(element(cuda_type(dtype)), "constexpr GatherShape kShape{.job = GatherJob{",
                   static_cast<int>(shape.job), "}, .columns = ", shape.columns, ", .quantized = ",
                   shape.quantized, ", .sums = KeySums{", static_cast<int>(shape.sums), "}};\n"),
            "kernels/gather/kernel.cuh");
      });
}

SparseModule indexer_module(const Target& target, DType dtype, const IndexerShape& shape,
                            const tune::Config& config) {
  return module_for(
      target, key_of(target, dtype, shape),
      {"foveate_index", shape.threads(), shape.shared_bytes()}, config, [&] {
        return instance("kernels/params/indexer.h",
                        concat(element(dtype == DType::kFloat8E4M3 ? "E4M3Pair" : cuda_type(dtype)),
                               "constexpr IndexerShape kShape{.warpgroups = ", shape.warpgroups,
                               ", .heads = ", shape.heads, ", .columns = ", shape.columns, "};\n"),
                        "kernels/indexer/scores.cuh");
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

IndexerShape indexer_shape(i64 queries, i64 heads, i64 row_bytes) {
  IndexerShape shape{3, static_cast<int>(std::bit_ceil(std::max<u64>(heads, 8))),
                     static_cast<int>(round_up<i64>(row_bytes / 2, 16))};
  if (queries <= shape.group_queries() || shape.stages() < 2) shape.warpgroups = 1;
  return shape;
}

std::map<std::string, jit::Resources> compile_sparse_kernels(const std::string& arch) {
  const Target target = target_named(arch);
  constexpr int kHeads = 64, kIndexSize = 128;
  const auto gather = [&](GatherJob job, int columns, KeySums sums = KeySums::kFloat,
                          int quantized = 0) {
    return gather_module(target, DType::kBFloat16, {job, columns, quantized, sums}).resources;
  };
  const auto indexer = [&](DType dtype, int queries) {
    return indexer_module(target, dtype,
                          indexer_shape(queries, kHeads, i64{kIndexSize} * size_of(dtype)))
        .resources;
  };
  using enum GatherJob;
  return {{"prefill", gather(kAttend, kMlaKeySize)},
          {"decode", gather(kAttend, kMlaKeySize, KeySums::kFloat, 1)},
          {"backward", gather(kDifferentiate, kMlaKeySize)},
          {"backward, measuring", gather(kDifferentiate, kMlaKeySize, KeySums::kMeasure)},
          {"backward, fixed point", gather(kDifferentiate, kMlaKeySize, KeySums::kFixed)},
          {"mean weights", gather(kSumWeights, kMlaKeySize)},
          {"index scores", gather(kSumScores, kIndexSize)},
          {"index scores, backward", gather(kDifferentiateScores, kIndexSize)},
          {"indexer, e4m3", indexer(DType::kFloat8E4M3, 4096)},
          {"indexer, bf16 decode", indexer(DType::kBFloat16, 1)},
          {"select", select_module(target).resources},
          {"select, short rows", short_select_module(target).resources},
          {"quantize", quantize_module(target, DType::kBFloat16).resources}};
}

}  // namespace foveate::cuda
