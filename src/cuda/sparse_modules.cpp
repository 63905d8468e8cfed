#include "src/cuda/sparse_modules.h"

#include "kernels/params/append.h"
#include "kernels/params/merge.h"
#include "src/codegen/functor.h"
#include "src/common/lru_cache.h"
#include "src/cuda/family.h"
#include "src/cuda/indexer.h"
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
  return *modules.get(key + entry.name, [&] {
    const std::string text = source();
    const jit::Binary& binary = jit::compile(text, target.arch, config.compiler_flags());
    const jit::Resources resources = jit::resources_of(binary, entry.name);
    if (entry.trades_registers) check_registers(resources, entry.threads, 1);
    const auto helper = [&](const char* name) {
      return entry.has_helpers ? kernel_of(target, binary, name, kGatherHelperThreads)
                               : jit::Kernel{};
    };
    return std::make_shared<SparseModule>(SparseModule{
        resources, kernel_of(target, binary, entry.name, entry.threads, entry.shared_bytes),
        helper("foveate_prepare"), helper("foveate_finish"), std::make_shared<std::string>(text)});
  });
}

}  // namespace

SparseModule gather_module(const Target& target, const Family& family, DType dtype,
                           const GatherShape& shape, const tune::Config& config) {
  return module_for(
      target, module_key<GatherShape>(target, family, dtype, {&shape, 1}, config),
      {"foveate_gather", shape.threads(), shape.shared_bytes(), true, shape.trades_registers()},
      config, [&] {
        return instance("kernels/params/gather.h", element(dtype) + definition_of(shape),
                        family.gather.header());
      });
}

SparseModule indexer_module(const Target& target, const Family& family, DType dtype,
                            const IndexerShape& shape, const tune::Config& config) {
  return module_for(target, module_key<IndexerShape>(target, family, dtype, {&shape, 1}, config),
                    {"foveate_index", shape.threads(), shape.shared_bytes()}, config, [&] {
                      return instance("kernels/params/indexer.h",
                                      element(family.indexer.element(dtype)) + definition_of(shape),
                                      family.indexer.header());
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

SparseModule sets_module(const Target& target) {
  return module_for(target, key_of(target), {"foveate_sets", kSetsThreads, 0}, {},
                    [] { return "#include \"kernels/selected/sets.cuh\"\n"; });
}

SparseModule pool_module(const Target& target) {
  return module_for(target, key_of(target), {"foveate_pool_scores", PoolParams::kThreads, 0}, {},
                    [] { return "#include \"kernels/indexer/pool.cuh\"\n"; });
}

SparseModule unite_module(const Target& target) {
  return module_for(target, key_of(target), {"foveate_unite", kUniteThreads, 0}, {},
                    [] { return "#include \"kernels/gather/united/unite.cuh\"\n"; });
}

SparseModule quantize_module(const Target& target, DType dtype) {
  return module_for(target, key_of(target, dtype), {"foveate_quantize", kQuantizeThreads, 0}, {},
                    [&] {
                      return instance("kernels/params/mla_cache.h", element(dtype),
                                      "kernels/gather/quantize.cuh");
                    });
}

SparseModule merge_module(const Target& target, DType dtype) {
  return module_for(target, key_of(target, dtype),
                    {"foveate_merge_states", MergeParams::kThreads, 0}, {}, [&] {
                      return instance("kernels/params/merge.h", element(dtype),
                                      "kernels/utility/merge_states.cuh");
                    });
}

SparseModule append_module(const Target& target, DType dtype, bool quantizes) {
  return module_for(target, key_of(target, dtype, quantizes),
                    {"foveate_append", AppendParams::kThreads, 0}, {}, [&] {
                      const char* stored = quantizes ? "Float8E4M3" : "Element";
                      return instance("kernels/params/append.h",
                                      concat(element(dtype), "using Stored = ", stored, ";\n"),
                                      "kernels/utility/append.cuh");
                    });
}

std::map<std::string, jit::Resources> compile_sparse_kernels(const std::string& arch,
                                                             const std::vector<std::string>& only) {
  const Target target = target_named(arch);
  constexpr int kHeads = 64, kIndexSize = 128;
  using Compile = std::function<SparseModule()>;
  const auto gather = [&](GatherJob job, int columns, KeySums sums = KeySums::kFloat,
                          RowFormat format = RowFormat::kPlain, DType dtype = DType::kBFloat16,
                          SlotSource source = SlotSource::kOneList) -> Compile {
    const Family& family = family_for(target, {dtype});
    const GatherShape shape = family.gather.laid_out(
        {job, columns, columns == kIndexSize ? 0 : kLatentSize, format, sums, false, false, source},
        target, dtype, kHeads);
    return [&, dtype, shape] { return gather_module(target, family, dtype, shape); };
  };
  const auto indexer = [&](DType dtype, int queries, int heads, int block_size = 1,
                           IndexActivation activation = IndexActivation::kRelu) -> Compile {
    const Family& family = family_for(target, {dtype});
    const IndexerShape shape = indexer_shape(
        {target, &family, dtype, 1, queries, heads, kIndexSize, 0, 0, 1, block_size, activation});
    return [&, dtype, shape] { return indexer_module(target, family, dtype, shape); };
  };
  using enum GatherJob;
  const std::map<std::string, Compile> kernels{
      {"prefill", gather(kAttend, kMlaKeySize)},
      {"decode", gather(kAttend, kMlaKeySize, KeySums::kFloat, RowFormat::kMlaFp8)},
      {"decode, V4", gather(kAttend, kLatentSize, KeySums::kFloat, RowFormat::kV4Fp8,
                            DType::kBFloat16, SlotSource::kTwoLists)},
      {"decode, dense", gather(kAttend, kMlaKeySize, KeySums::kFloat, RowFormat::kPlain,
                               DType::kBFloat16, SlotSource::kPages)},
      {"backward", gather(kDifferentiate, kMlaKeySize)},
      {"backward, measuring", gather(kDifferentiate, kMlaKeySize, KeySums::kMeasure)},
      {"backward, fixed point", gather(kDifferentiate, kMlaKeySize, KeySums::kFixed)},
      {"backward, fp32",
       gather(kDifferentiate, kMlaKeySize, KeySums::kFloat, RowFormat::kPlain, DType::kFloat32)},
      {"backward, row sums", gather(kSumRows, kMlaKeySize)},
      {"mean weights", gather(kSumWeights, kMlaKeySize)},
      {"index scores", gather(kSumScores, kIndexSize)},
      {"index scores, backward", gather(kDifferentiateScores, kIndexSize)},
      {"indexer, e4m3", indexer(DType::kFloat8E4M3, 4096, kHeads)},
      {"indexer, bf16 decode", indexer(DType::kBFloat16, 1, kHeads)},
      {"indexer, blocks", indexer(DType::kBFloat16, 4096, 1, 128, IndexActivation::kLinear)},
      {"indexer, softmax", indexer(DType::kBFloat16, 4096, 16, 8, IndexActivation::kSoftmax)},
      {"pool scores", [&] { return pool_module(target); }},
      {"select", [&] { return select_module(target); }},
      {"select, short rows", [&] { return short_select_module(target); }},
      {"merge", [&] { return merge_module(target, DType::kBFloat16); }},
      {"append", [&] { return append_module(target, DType::kBFloat16, true); }},
      {"quantize", [&] { return quantize_module(target, DType::kBFloat16); }}};
  std::map<std::string, jit::Resources> found;
  for (const auto& [name, compile] : kernels) {
    if (only.empty() || std::ranges::count(only, name) > 0) found[name] = compile().resources;
  }
  return found;
}

}  // namespace foveate::cuda
