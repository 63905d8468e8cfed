// The extension module, and programmable attention's part of it.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <exception>
#include <utility>

#include "foveate/faults.h"
#include "python/calls.h"
#include "src/plan/step_plans.h"

namespace foveate {
namespace {

// Of a tensor that Python has allocated or checked, or of None.
float* floats(nb::handle tensor) {
  if (tensor.is_none()) return nullptr;
  return static_cast<float*>(describe_own(tensor, "a result"_name).view.data);
}

TensorView own(nb::handle out) { return describe_own(out, "out"_name).view; }

// In memory on the device of a tensor.
struct HeldStepPlans {
  nb::object like;
  nb::list held{};
  StepPlans plans{Scratch{like, held}};
};

// `outputs` are the output and lse.
void attend_paged(const nb::tuple& context, nb::handle call, const nb::tuple& outputs,
                  bool deterministic, HeldStepPlans* step) {
  Context borrowed = context_from(context);
  if (step != nullptr) borrowed.step = &step->plans;
  CallReader reader;
  const PagedArguments inputs = reader.paged(call, deterministic);
  const AttentionResults results{own(outputs[0]), floats(outputs[1])};
  const nb::gil_scoped_release unlocked;
  paged_attention(borrowed, inputs, results.out, results.lse);
}

// `outputs` are in the order of AttentionResults.
void attend(const nb::tuple& context, nb::handle call, const nb::tuple& outputs,
            Integer pooled_block) {
  const Context borrowed = context_from(context);
  CallReader reader;
  const AttentionArguments inputs = reader.attention(call);
  const AttentionResults results{own(outputs[0]), floats(outputs[1]), floats(outputs[2]),
                                 floats(outputs[3]), pooled_block};
  const nb::gil_scoped_release unlocked;
  flex_attention(borrowed, inputs, results);
}

// Whether `empty_like` gives these strides: in some order, with the last one last, the axes are
// dense.
bool is_packed(const TensorView& tensor) {
  std::array<int, 3> axes{0, 1, 2};
  std::ranges::sort(axes, {}, [&](int axis) { return tensor.strides[axis]; });
  Integer stride = tensor.sizes[3];
  for (const int axis : axes) {
    if (tensor.sizes[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.sizes[axis];
  }
  return tensor.strides[3] == 1;
}

// Whether the output is `empty_like(query)`. It may say no for tensors that are not real.
bool are_packed_alike(nb::handle query, nb::handle value) {
  const auto queries = plain_layout(query), values = plain_layout(value);
  return queries && values && queries->rank == 4 && is_packed(*queries) &&
         queries->sizes[3] == values->sizes[3];
}

// A call's whole way, in a third of Python's time, if nobody watches it and it wants only an
// output. Otherwise None. That output is like the query, or with `by_token` a dense [B, L, H, Ev].
// `loaded` has the GPUs whose tuning results have been read.
nb::object attend_directly(nb::handle call, const nb::set& loaded, bool by_token) {
  if (nb::cast<bool>(call.attr("with_lse"_name)) || nb::cast<bool>(call.attr("max_scores"_name))) {
    return nb::none();
  }
  const nb::list tensors = tensors_in(call);
  if (is_traced(tensors) || needs_gradients(tensors) || is_deterministic()) return nb::none();
  CallReader reader;
  const AttentionArguments inputs = reader.attention(call);
  const auto& sizes = inputs.query.sizes;
  const Integer value_size = inputs.value.sizes[3];
  const int device = inputs.query.device;
  if (reader.has_copies() || (device != kCpu && !loaded.contains(device)) ||
      !(by_token || (is_packed(inputs.query) && sizes[3] == value_size))) {
    return nb::none();
  }
  const nb::object query = call.attr("query"_name);
  const nb::tuple context = context_of(query, nb::none());
  const Context borrowed = context_from(context);
  nb::object out;
  try {
    out = by_token ? query.attr("new_empty"_name)(sizes[0], sizes[2], sizes[1], value_size)
                   : pytorch().torch.attr("empty_like"_name)(query);
  } catch (const nb::python_error&) {
    check_arguments(borrowed, inputs);  // A size past the limits explains more than lack of memory.
    throw;
  }
  AttentionResults results{own(out)};
  if (by_token) {
    std::swap(results.out.sizes[1], results.out.sizes[2]);
    std::swap(results.out.strides[1], results.out.strides[2]);
  }
  {
    const nb::gil_scoped_release unlocked;
    flex_attention(borrowed, inputs, results);
  }
  return out;
}

AttentionArguments for_training(CallReader& reader, nb::handle call, nb::handle trainable) {
  AttentionArguments inputs = reader.attention(call);
  if (inputs.score_mod) inputs.score_mod->trainable = nb::cast<std::vector<int>>(trainable);
  return inputs;
}

// `given` are the output, lse and their gradients. `outputs` are in the order of
// AttentionGradients.
void differentiate(const nb::tuple& context, nb::handle call, nb::handle trainable,
                   const nb::tuple& given, const nb::tuple& outputs, bool deterministic,
                   nb::handle row_sums, bool only_row_sums) {
  const Context borrowed = context_from(context);
  CallReader reader;
  const AttentionArguments inputs = for_training(reader, call, trainable);
  const HeldView d_out = describe(given[2], "out's gradient"_name),
                 out = describe(given[0], "out"_name);
  const AttentionResults results{out.view, floats(given[1])};
  const AttentionGradients gradients{
      d_out.view,       floats(given[3]),   own(outputs[0]),    own(outputs[1]),
      own(outputs[2]),  floats(outputs[3]), floats(outputs[4]), deterministic || is_deterministic(),
      floats(row_sums), only_row_sums};
  const nb::gil_scoped_release unlocked;
  flex_attention_backward(borrowed, inputs, results, gradients);
}

// `given` are the tangents in the order of AttentionTangents. `outputs` are the output, lse, their
// tangents, and max_scores.
void attend_dual(const nb::tuple& context, nb::handle call, nb::handle varied,
                 const nb::tuple& given, const nb::tuple& outputs) {
  const Context borrowed = context_from(context);
  CallReader reader;
  const AttentionArguments inputs = for_training(reader, call, varied);
  const HeldView query = describe(given[0], "query's tangent"_name),
                 key = describe(given[1], "key's tangent"_name),
                 value = describe(given[2], "value's tangent"_name),
                 sinks =
                     given[3].is_none() ? HeldView{} : describe(given[3], "sinks' tangent"_name);
  const AttentionResults results{own(outputs[0]), floats(outputs[1]), floats(outputs[4])};
  const AttentionTangents tangents{
      query.view,        key.view,
      value.view,        sinks.tensor ? std::optional(sinks.view) : std::nullopt,
      floats(given[4]),  own(outputs[2]),
      floats(outputs[3])};
  const nb::gil_scoped_release unlocked;
  flex_attention_jvp(borrowed, inputs, results, tangents);
}

nb::dict explain_call(const nb::tuple& context, nb::handle call, nb::handle trainable,
                      const std::string& arch, bool backward, bool deterministic, bool jvp) {
  const Context borrowed = context_from(context);
  CallReader reader;
  const AttentionArguments inputs = for_training(reader, call, trainable);
  const Explanation found = [&] {
    const nb::gil_scoped_release unlocked;
    return jvp ? explain_jvp(borrowed, inputs, arch)
               : explain(borrowed, inputs, arch, backward, deterministic);
  }();
  return fields_of(found);
}

void fill_lists(const nb::tuple& context, nb::handle mask, const nb::tuple& shape,
                nb::handle block_size, nb::handle by_query, nb::handle by_key) {
  const Context borrowed = context_from(context);
  CallReader reader;
  const Function function = reader.function(mask);
  const MaskShape sizes{integer(shape[0]), integer(shape[1]), integer(shape[2]), integer(shape[3])};
  const BlockMask rows = reader.blocks(block_size, by_query);
  const BlockMask columns = reader.blocks(block_size, by_key);
  const nb::gil_scoped_release unlocked;
  create_block_mask(borrowed, function, sizes, rows, columns);
}

nb::bytes classify(const nb::tuple& context, nb::handle mask, Integer queries, Integer keys,
                   Integer tile_queries, Integer tile_keys) {
  const Context borrowed = context_from(context);
  CallReader reader;
  const Function function = reader.function(mask);
  const auto words = [&] {
    const nb::gil_scoped_release unlocked;
    return classify_tiles(borrowed, function, {1, 1, queries, keys}, tile_queries, tile_keys);
  }();
  return nb::bytes(words.data(), words.size() * sizeof words[0]);
}

void translate(const std::exception_ptr& error, void* /*payload*/) {
  try {
    std::rethrow_exception(error);
  } catch (const TypeError& caught) {
    PyErr_SetString(PyExc_TypeError, caught.what());
  } catch (const NotImplementedError& caught) {
    PyErr_SetString(PyExc_NotImplementedError, caught.what());
  }
}

// Python runs signal handlers on no other.
std::uint64_t main_thread = 0;

void define(nb::module_& module) {
  main_thread = nb::cast<std::uint64_t>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  nb::register_exception_translator(translate);
#define FOVEATE_OP_NAME(Name, ...) #Name,
#define FOVEATE_DTYPE_NAME(Name, Type, text) text,
  module.attr("OPERATIONS") = std::vector<std::string>{FOVEATE_STRUCTURE(FOVEATE_OP_NAME)
                                                           FOVEATE_OPERATIONS(FOVEATE_OP_NAME)};
  module.attr("DTYPES") = std::vector<std::string>{FOVEATE_DTYPES(FOVEATE_DTYPE_NAME)};
  module.attr("MAX_OPERATIONS") = kMaxOperations;
  module.attr("MOST_MASK_BITS_BYTES") = kMostMaskBitsBytes;
  module.attr("MAX_RANK") = kMaxRank;

  define_pytorch(module);
  define_tensors(module);
  define_sparse(module);
  define_tuning(module);
  module.def("attend", attend);
  module.def("attend_directly", attend_directly);
  module.def("attend_dual", attend_dual);
  nb::class_<HeldStepPlans>(module, "StepPlans").def(nb::init<nb::object>());
  module.def("attend_paged", attend_paged, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none());
  module.def(
      "explain_paged", [](const nb::tuple& context, nb::handle call, const std::string& arch) {
        return fields_of(explain(context_from(context), CallReader().paged(call, false), arch));
      });
  module.def("differentiate", differentiate, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg().none(), nb::arg());
  module.def("are_packed_alike", are_packed_alike);
  module.def("check", [](const nb::tuple& context, nb::handle call) {
    check_arguments(context_from(context), CallReader().attention(call));
  });
  module.def("write_mask_bits", [](const nb::tuple& context, nb::handle call) {
    const Context borrowed = context_from(context);
    CallReader reader;
    const AttentionArguments inputs = reader.attention(call);
    const nb::gil_scoped_release unlocked;
    write_mask_bits(borrowed, inputs);
  });
  module.def("set_tape_type", set_tape_type);
  module.def("tensors_in", tensors_in);
  module.def("is_costly", [](nb::handle mask) { return is_costly(structure_from(mask)); });
  module.def("explain", explain_call);
  module.def("classify", classify);
  module.def("fill_lists", fill_lists);
  module.def("result_dtype", [](nb::handle code, int result) {
    return static_cast<int>(result_dtype(structure_from(code, result, 1)));
  });
  module.def("inputs_of", [](nb::handle mask) {
    const MaskInputs inputs = inputs_of(structure_from(mask));
    return std::pair(inputs.batch, inputs.head);
  });
  module.def("raise_faults", raise_faults);
  module.def("require",
             [](const nb::tuple& context, nb::handle broken, const std::string& message) {
               require(context_from(context), address<std::int32_t>(broken), message);
             });
  module.def("stats", [] {
    const Stats now = stats();
    return nb::make_tuple(now.compiles, now.disk_loads, now.compile_seconds);
  });
  module.def("set_nvrtc_folders", set_nvrtc_folders);
  module.def("nvrtc_version", nvrtc_version);
  module.def("cache_folder", cache_folder);
  module.def("cpu_instruction_sets", cpu_instruction_sets);
}

}  // namespace

void heed_signals() {
  if (PyThread_get_thread_ident() != main_thread) return;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace foveate

NB_MODULE(_core, module) { foveate::define(module); }
