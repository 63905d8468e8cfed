#include "src/cuda/tuning_keys.h"

#include "src/codegen/functor.h"
#include "src/common/dtype.h"
#include "src/common/lru_cache.h"
#include "src/cuda/configs.h"
#include "src/cuda/instances.h"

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

std::string path_mark(bool portable, const Target& target) {
  return concat(portable ? "+portable" : "",
                target.green ? concat("+green/", target.multiprocessors) : "", " ");
}

std::string start_of(std::string_view pass, const Attention& call, const BoundFunction& score,
                     const Target& target) {
  return concat(pass, call.dropout ? "+dropout" : "",
                call.paged() ? concat("+pages/", call.page_size()) : "",
                path_mark(is_portable(call, target), target), name_of(call.query.dtype),
                " size=", call.head_size(), "/", call.value_size(),
                " heads=", bucket_of(call.shape.batches * call.shape.heads),
                " sharing=", call.heads_per_key_head(), " queries=", bucket_of(call.shape.queries),
                " keys=", bucket_of(call.shape.keys),
                " graph=", graph_of(*call.mask.program, *score.program), " kept=");
}

}  // namespace

tune::Key tuning_key(const Attention& call, const Target& target) {
  return {[&] {
            return start_of(
                call.pools() ? concat("targets/", call.results.pooled_block) : "forward", call,
                call.score, target);
          },
          [&] { return call.sample_mask().kept_share; }};
}

tune::Key tuning_key(const Attention& call, const Backward& backward, const Target& target) {
  return {[&] { return start_of("backward", call, backward.by_query.score, target); },
          [&] { return call.sample_mask().kept_share; }};
}

tune::Key tuning_key(const Gather& call, const GatherShape& shape, bool has_output,
                     const Target& target) {
  return {[&call, &shape, has_output, &target] {
    constexpr const char* kJobs[] = {"sparse_mla", "sparse_mla_backward", "mean_weights",
                                     "index_scores", "index_scores_backward"};
    return concat(
        kJobs[static_cast<int>(shape.job)], has_output ? "" : "_lse", call.quantized ? "+fp8" : "",
        path_mark(shape.warps.portable(), target), name_of(call.q.dtype), " size=", call.columns(),
        " heads=", call.heads_per_group(), " queries=", bucket_of(call.queries() * call.groups),
        " topk=", bucket_of(call.selection.slots),
        " keys=", bucket_of(call.selection.horizon.keys));
  }};
}

tune::Key tuning_key(const Indexing& call, const Target& target) {
  return {[&] {
    const auto& sizes = call.q.sizes;
    return concat(call.pages.table == nullptr ? "indexer" : "indexer+pages",
                  path_mark(target.needs_portable(call.q.dtype), target), name_of(call.q.dtype),
                  " size=", sizes[3], " heads=", sizes[2], " batches=", bucket_of(sizes[0]),
                  " queries=", bucket_of(sizes[1]),
                  " keys=", bucket_of(call.candidates.horizon.keys));
  }};
}

}  // namespace foveate::cuda
