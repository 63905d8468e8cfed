#include "src/cuda/tuning_keys.h"

#include "src/codegen/functor.h"
#include "src/common/dtype.h"
#include "src/common/lru_cache.h"
#include "src/cuda/decode.h"
#include "src/cuda/family.h"
#include "src/cuda/instances.h"
#include "src/tune/choice.h"

namespace foveate::cuda {
namespace {

using tune::bucket_of;

// It leaves out the numbers and tensors, as the kernels do.
std::string graph_of(const Program& mask, const Program& score) {
  static auto& digests = *new LruCache<std::string>(kModulesKept);
  std::string key;
  append_bytes(key, &mask.id), append_bytes(key, &score.id);
  return *digests.get(key, [&] {
    return std::make_shared<std::string>(
        tune::digest_of(emit_functor(mask, "Mask", false) + emit_functor(score, "Score", false)));
  });
}

std::string green_mark(const Target& target) {
  return target.green ? concat("+green/", target.multiprocessors) : "";
}

// What follows the operation's name in every key.
template <class Problem>
std::string kernels_of(const Problem& problem) {
  return concat(problem.family->tuning_mark, green_mark(problem.target), " ",
                name_of(problem.dtype));
}

template <class Problem>
std::string attention_key(std::string_view pass, const Problem& problem, const Programs& programs) {
  const MaskShape& shape = problem.shape;
  return concat(pass, problem.drops() ? "+dropout" : "",
                problem.paged() ? concat("+pages/", problem.page_size) : "",
                problem.e4m3_keys ? "+e4m3" : "", kernels_of(problem), " size=", problem.head_size,
                "/", problem.value_size, " heads=", bucket_of(shape.batches * shape.heads),
                " sharing=", problem.heads_per_key_head(), " queries=", bucket_of(shape.queries),
                " keys=", bucket_of(shape.keys),
                " graph=", graph_of(*programs.mask.program, *programs.score.program), " kept=");
}

}  // namespace

std::string tuning_key(const ForwardProblem& problem) {
  const std::string pass = problem.tangents ? "jvp" : (problem.eight_bits ? "fp8" : "forward");
  return attention_key(problem.pools() ? concat("targets/", problem.pooled_block) : pass, problem,
                       problem.programs);
}

std::string tuning_key(const BackwardProblem& problem) {
  return attention_key("backward", problem, problem.by_query);
}

std::string tuning_key(const DecodeProblem& problem) {
  return concat("decode+pages/", problem.page_size, problem.e4m3_keys ? "+fp8" : "",
                problem.leaves_room ? "+prefill" : "", green_mark(problem.target), " ",
                name_of(problem.dtype), " size=", problem.head_size, "/", problem.value_size,
                " heads=", bucket_of(i64{problem.requests} * problem.heads),
                " sharing=", problem.heads_per_key_head(), " queries=", bucket_of(problem.longest),
                " keys=", bucket_of(problem.capacity),
                " graph=", graph_of(*problem.mask.program, *problem.score.program));
}

std::string tuning_key(const GatherProblem& problem) {
  constexpr const char* kJobs[] = {"sparse_mla", "sparse_mla_backward", "mean_weights",
                                   "index_scores", "index_scores_backward"};
  constexpr const char* kSources[] = {"", "+extra", "+dense"};
  const std::string sizes =
      concat(" heads=", problem.heads_per_group,
             " queries=", bucket_of(problem.batches * problem.queries * problem.groups),
             " topk=", bucket_of(problem.slots), " keys=", bucket_of(problem.keys));
  if (problem.block_size > 0) {
    return concat(problem.job == GatherJob::kAttend ? "selected" : "selected_backward",
                  kernels_of(problem), " size=", problem.columns, "/",
                  problem.own_values ? problem.value_columns : 0, " block=", problem.block_size,
                  sizes);
  }
  return concat(kJobs[static_cast<int>(problem.job)], problem.has_output ? "" : "_lse",
                problem.format == RowFormat::kPlain ? "" : "+fp8",
                kSources[static_cast<int>(problem.source)], kernels_of(problem),
                " size=", problem.columns, sizes);
}

std::string tuning_key(const IndexerProblem& problem) {
  const auto unless_one = [](const char* name, int value) {
    return value == 1 ? std::string() : concat(name, value);
  };
  return concat(
      problem.page_size == 0 ? "indexer" : "indexer+pages", problem.grouped_keys ? "+grouped" : "",
      problem.activation == IndexActivation::kSoftmax ? "+softmax" : "", kernels_of(problem),
      " size=", problem.size, " heads=", problem.heads, unless_one(" groups=", problem.groups),
      unless_one(" block=", problem.block_size), " batches=", bucket_of(problem.batches),
      " queries=", bucket_of(problem.queries), " keys=", bucket_of(problem.keys));
}

}  // namespace foveate::cuda
