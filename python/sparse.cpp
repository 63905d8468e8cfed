// Selected and DeepSeek's sparse attention in the extension module. Results come as addresses.
#include <nanobind/stl/vector.h>

#include "foveate/indexer.h"
#include "foveate/merge.h"
#include "python/calls.h"
#include "src/cuda/sparse_modules.h"

namespace foveate {
namespace {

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
  using Call = nb::handle;
  module.def("selected_attention", [](Fields context, Call call, Address out, Address lse) {
    call_unlocked(selected_attention, context, CallReader().selected(call),
                  SelectedResults{address(out), address<float>(lse)});
  });
  module.def("selected_attention_backward", [](Fields context, Call call, Address out, Address lse,
                                               nb::handle d_out, Address d_lse, nb::handle to) {
    CallReader reader;
    const SelectedArguments arguments = reader.selected(call);
    call_unlocked(
        selected_attention_backward, context, arguments,
        SelectedResults{address(out), address<float>(lse)},
        SelectedGradients{reader.rows(d_out, "out's gradient"_name), address<float>(d_lse),
                          address(to[0]), address(to[1]), address(to[2]), address(to[3]),
                          address(to[4]), address<float>(to[5])});
  });
  module.def("explain_selected",
             [](Fields context, Call call, const std::string& arch, bool backward) {
               Explanation found;
               call_unlocked(
                   [&](const Context& borrowed, const SelectedArguments& arguments) {
                     found = explain(borrowed, arguments, arch, backward);
                   },
                   context, CallReader().selected(call));
               return fields_of(found);
             });
  module.def(
      "sparse_mla", [](Fields context, Call call, Address out, Address lse, Address max_scores) {
        call_unlocked(sparse_mla, context, CallReader().gather(call),
                      SparseResults{address(out), address<float>(lse), address<float>(max_scores)});
      });
  module.def("mla_decode", [](Fields context, Call call, Address out, Address lse) {
    call_unlocked(mla_decode, context, CallReader().decode(call), address(out),
                  address<float>(lse));
  });
  module.def("sparse_mla_backward", [](Fields context, Call call, Address out, Address lse,
                                       nb::handle d_out, Address d_lse, Address d_q, Address d_kv,
                                       Address d_sinks) {
    CallReader reader;
    const SparseArguments arguments = reader.gather(call);
    call_unlocked(sparse_mla_backward, context, arguments,
                  SparseResults{address(out), address<float>(lse)},
                  SparseGradients{reader.rows(d_out, "out's gradient"_name), address<float>(d_lse),
                                  address(d_q), address(d_kv), address<float>(d_sinks)});
  });
  module.def("index_scores_and_targets", [](Fields context, Call index, Call attention,
                                            Address weights, Address scores, Address targets) {
    call_unlocked(index_scores_and_targets, context, CallReader().gather(index),
                  CallReader().gather(attention), address<float>(weights), address<float>(scores),
                  address<float>(targets));
  });
  module.def("index_scores",
             [](Fields context, Call call, Address weights, Address scores, bool rectifies) {
               call_unlocked(index_scores, context, CallReader().gather(call),
                             address<float>(weights), address<float>(scores), rectifies);
             });
  module.def("mean_attention_weights", [](Fields context, Call call, Address lse, Address targets) {
    call_unlocked(mean_attention_weights, context, CallReader().gather(call), address<float>(lse),
                  address<float>(targets));
  });
  module.def("index_scores_backward",
             [](Fields context, Call call, Address weights, Address d_scores, Address d_q,
                Address d_k, Address d_weights, bool rectifies) {
               call_unlocked(index_scores_backward, context, CallReader().gather(call),
                             address<float>(weights),
                             IndexGradients{address<float>(d_scores), address(d_q), address(d_k),
                                            address<float>(d_weights)},
                             rectifies);
             });
  module.def("quantize_mla_cache", [](Fields context, nb::handle kv, Address cache) {
    call_unlocked(quantize_mla_cache, context, CallReader().rows(kv, "kv"_name), address(cache));
  });
  module.def("indexer_topk", [](Fields context, Call call, Address chosen) {
    call_unlocked(indexer_topk, context, CallReader().indexer(call), address<int>(chosen));
  });
  module.def("topk", [](Fields context, nb::handle scores, Integer k, Address chosen) {
    call_unlocked(topk, context, tensor_from(scores), k, address<int>(chosen));
  });
  module.def("merge_states",
             [](Fields context, nb::handle outs, nb::handle lses, Address out, Address lse) {
               call_unlocked(merge_states, context, tensor_from(outs), tensor_from(lses),
                             address(out), address<float>(lse));
             });
  module.def("append_to_cache", [](Fields context, Call call) {
    call_unlocked(append_to_cache, context, CallReader().append(call));
  });
  module.def("compile_sparse_kernels", compile_kernels);
}

}  // namespace foveate
