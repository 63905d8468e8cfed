// DeepSeek's sparse attention in the extension module. Tuples are in the order of their structs.
#include <nanobind/stl/vector.h>

#include "foveate/indexer.h"
#include "foveate/merge.h"
#include "python/conversions.h"
#include "src/cuda/sparse_modules.h"

namespace foveate {
namespace {

std::optional<TensorView> tensor_or_none(nb::handle value) {
  return unless_none(tensor_from, value);
}

Causality causality_from(const nb::tuple& fields) {
  return {nb::cast<bool>(fields[0]), integer(fields[1]), tensor_or_none(fields[2])};
}

SparseArguments sparse_from(const nb::tuple& fields) {
  return {tensor_from(fields[0]),
          tensor_from(fields[1]),
          tensor_from(fields[2]),
          causality_from(nb::cast<nb::tuple>(fields[3])),
          tensor_or_none(fields[4]),
          tensor_or_none(fields[5]),
          nb::cast<std::optional<double>>(fields[6]),
          nb::cast<bool>(fields[7]),
          nb::cast<bool>(fields[8])};
}

IndexerArguments indexer_from(const nb::tuple& fields) {
  return {tensor_from(fields[0]),
          tensor_from(fields[1]),
          tensor_from(fields[2]),
          integer(fields[3]),
          causality_from(nb::cast<nb::tuple>(fields[4])),
          tensor_or_none(fields[5]),
          tensor_or_none(fields[6]),
          tensor_or_none(fields[7]),
          tensor_or_none(fields[8]),
          nb::cast<bool>(fields[9])};
}

template <class Function, class... Arguments>
void call_unlocked(Function function, const nb::tuple& context, const Arguments&... arguments) {
  const Context borrowed = context_from(context);
  const nb::gil_scoped_release unlocked;
  function(borrowed, arguments...);
}

nb::dict compile_kernels(const std::string& arch, const std::vector<std::string>& only) {
  nb::dict reports;
  for (const auto& [name, resources] : cuda::compile_sparse_kernels(arch, only)) {
    reports[name.c_str()] = nb::make_tuple(resources.spilled_bytes, resources.serialized_matmuls);
  }
  return reports;
}

}  // namespace

void define_sparse(nb::module_& module) {
  using Fields = const nb::tuple&;
  using Address = nb::handle;
  module.def("sparse_mla", [](Fields context, Fields arguments, Address out, Address lse,
                              Address max_scores) {
    call_unlocked(sparse_mla, context, sparse_from(arguments),
                  SparseResults{address(out), address<float>(lse), address<float>(max_scores)});
  });
  module.def("sparse_mla_backward",
             [](Fields context, Fields arguments, Address out, Address lse, Fields gradients) {
               call_unlocked(sparse_mla_backward, context, sparse_from(arguments),
                             SparseResults{address(out), address<float>(lse)},
                             SparseGradients{tensor_from(gradients[0]),
                                             address<float>(gradients[1]), address(gradients[2]),
                                             address(gradients[3]), address<float>(gradients[4])});
             });
  module.def("index_scores_and_targets", [](Fields context, Fields index, Fields attention,
                                            Address weights, Address scores, Address targets) {
    call_unlocked(index_scores_and_targets, context, sparse_from(index), sparse_from(attention),
                  address<float>(weights), address<float>(scores), address<float>(targets));
  });
  module.def("index_scores_backward", [](Fields context, Fields arguments, Address weights,
                                         Fields gradients) {
    call_unlocked(index_scores_backward, context, sparse_from(arguments), address<float>(weights),
                  IndexGradients{address<float>(gradients[0]), address(gradients[1]),
                                 address(gradients[2]), address<float>(gradients[3])});
  });
  module.def("quantize_mla_cache", [](Fields context, nb::handle kv, Address cache) {
    call_unlocked(quantize_mla_cache, context, tensor_from(kv), address(cache));
  });
  module.def("indexer_topk", [](Fields context, Fields arguments, Address chosen) {
    call_unlocked(indexer_topk, context, indexer_from(arguments), address<int>(chosen));
  });
  module.def("topk", [](Fields context, nb::handle scores, Integer k, Address chosen) {
    call_unlocked(topk, context, tensor_from(scores), k, address<int>(chosen));
  });
  module.def("merge_states",
             [](Fields context, nb::handle outs, nb::handle lses, Address out, Address lse) {
               call_unlocked(merge_states, context, tensor_from(outs), tensor_from(lses),
                             address(out), address<float>(lse));
             });
  module.def("compile_sparse_kernels", compile_kernels);
}

}  // namespace foveate
