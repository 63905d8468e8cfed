// The extension module, and programmable attention's part of it.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <exception>
#include <utility>

#include "foveate/faults.h"
#include "foveate/paged_attention.h"
#include "python/conversions.h"

namespace foveate {
namespace {

// A number may also be a one-element CPU tensor, which is read now.
Number number_from(nb::handle value) {
  if (PyLong_Check(value.ptr())) return integer(nb::int_(value));
  if (PyFloat_Check(value.ptr())) return nb::cast<double>(value);
  return number_from(value.attr("item")());
}

// (code, result, numbers, tensors, trainable), with four integers to each instruction.
Function function_from(nb::handle description) {
  const auto fields = nb::cast<nb::tuple>(description);
  const auto code = nb::cast<nb::list>(fields[0]);
  Function function;
  function.code.reserve(code.size() / 4);
  for (std::size_t at = 0; at + 4 <= code.size(); at += 4) {
    function.code.push_back(
        {integer(code[at]), {integer(code[at + 1]), integer(code[at + 2]), integer(code[at + 3])}});
  }
  function.result = nb::cast<int>(fields[1]);
  for (const nb::handle number : nb::cast<nb::list>(fields[2])) {
    function.numbers.push_back(number_from(number));
  }
  for (const nb::handle tensor : nb::cast<nb::list>(fields[3])) {
    function.tensors.push_back(tensor_from(tensor));
  }
  function.trainable = nb::cast<std::vector<int>>(fields[4]);
  return function;
}

// (block queries, block keys, counts, indices), then perhaps the full counts and indices.
BlockMask block_mask_from(nb::handle description) {
  const auto fields = nb::cast<nb::tuple>(description);
  BlockMask blocks{
      integer(fields[0]), integer(fields[1]), {tensor_from(fields[2]), tensor_from(fields[3])}, {}};
  if (fields.size() > 4) blocks.full = {tensor_from(fields[4]), tensor_from(fields[5])};
  return blocks;
}

Dropout dropout_from(nb::handle description) {
  const auto fields = nb::cast<nb::tuple>(description);
  return {nb::cast<double>(fields[0]), tensor_from(fields[1])};
}

// In the order of AttentionArguments.
AttentionArguments arguments_from(const nb::tuple& fields) {
  return {tensor_from(fields[0]),
          tensor_from(fields[1]),
          tensor_from(fields[2]),
          unless_none(function_from, fields[3]),
          unless_none(function_from, fields[4]),
          unless_none(block_mask_from, fields[5]),
          unless_none(tensor_from, fields[6]),
          nb::cast<std::optional<double>>(fields[7]),
          nb::cast<bool>(fields[8]),
          nb::cast<std::string>(fields[9]),
          unless_none(dropout_from, fields[10]),
          unless_none(tensor_from, fields[11])};
}

// In the order of PagedArguments.
PagedArguments paged_arguments_from(const nb::tuple& fields) {
  return {tensor_from(fields[0]),
          tensor_from(fields[1]),
          tensor_from(fields[2]),
          tensor_from(fields[3]),
          tensor_from(fields[4]),
          unless_none(function_from, fields[5]),
          unless_none(function_from, fields[6]),
          unless_none(tensor_from, fields[7]),
          nb::cast<std::optional<double>>(fields[8]),
          unless_none(tensor_from, fields[9]),
          nb::cast<std::optional<Integer>>(fields[10]),
          nb::cast<bool>(fields[11])};
}

void attend_paged(const nb::tuple& context, const nb::tuple& arguments, nb::handle out,
                  nb::handle lse) {
  const Context borrowed = context_from(context);
  const PagedArguments inputs = paged_arguments_from(arguments);
  const AttentionResults results{tensor_from(out), address<float>(lse)};
  const nb::gil_scoped_release unlocked;
  paged_attention(borrowed, inputs, results.out, results.lse);
}

void attend(const nb::tuple& context, const nb::tuple& arguments, nb::handle out, nb::handle lse,
            nb::handle max_scores, nb::handle block_maxima, Integer pooled_block) {
  const Context borrowed = context_from(context);
  const AttentionArguments inputs = arguments_from(arguments);
  const AttentionResults results{tensor_from(out), address<float>(lse), address<float>(max_scores),
                                 address<float>(block_maxima), pooled_block};
  const nb::gil_scoped_release unlocked;
  flex_attention(borrowed, inputs, results);
}

// `fields` are in the order of AttentionGradients.
void differentiate(const nb::tuple& context, const nb::tuple& arguments, nb::handle out,
                   nb::handle lse, const nb::tuple& fields) {
  const Context borrowed = context_from(context);
  const AttentionArguments inputs = arguments_from(arguments);
  const AttentionResults results{tensor_from(out), address<float>(lse)};
  const AttentionGradients gradients{tensor_from(fields[0]),    address<float>(fields[1]),
                                     tensor_from(fields[2]),    tensor_from(fields[3]),
                                     tensor_from(fields[4]),    address<float>(fields[5]),
                                     address<float>(fields[6]), nb::cast<bool>(fields[7]),
                                     address<float>(fields[8]), nb::cast<bool>(fields[9])};
  const nb::gil_scoped_release unlocked;
  flex_attention_backward(borrowed, inputs, results, gradients);
}

nb::dict fields_of(const Explanation& found) {
  nb::dict fields;
  fields["backend"] = found.backend;
  fields["config"] = found.config;
  fields["why_config"] = found.why_config;
  fields["configs"] = nb::tuple(nb::cast(found.configs));
  fields["tile"] = std::pair(found.tile_queries, found.tile_keys);
  fields["grid_line"] = found.grid_line;
  fields["packed_heads"] = found.packed_heads;
  fields["splits"] = found.splits;
  fields["why_unsplit"] = found.why_unsplit;
  fields["registers"] = found.registers;
  fields["spilled_bytes"] = found.spilled_bytes;
  fields["shared_bytes"] = found.shared_bytes;
  fields["serialized_matmuls"] = found.serialized_matmuls;
  fields["wide_integers"] = found.wide_integers;
  fields["empty_tiles"] = found.tiles.empty;
  fields["partial_tiles"] = found.tiles.partial;
  fields["full_tiles"] = found.tiles.full;
  fields["source"] = found.source;
  return fields;
}

nb::dict explain_call(const nb::tuple& context, const nb::tuple& arguments, const std::string& arch,
                      bool backward, bool deterministic) {
  const Context borrowed = context_from(context);
  const AttentionArguments inputs = arguments_from(arguments);
  const Explanation found = [&] {
    const nb::gil_scoped_release unlocked;
    return explain(borrowed, inputs, arch, backward, deterministic);
  }();
  return fields_of(found);
}

void fill_lists(const nb::tuple& context, nb::handle mask, const nb::tuple& shape,
                nb::handle by_query, nb::handle by_key) {
  const Context borrowed = context_from(context);
  const Function function = function_from(mask);
  const MaskShape sizes{integer(shape[0]), integer(shape[1]), integer(shape[2]), integer(shape[3])};
  const BlockMask rows = block_mask_from(by_query), columns = block_mask_from(by_key);
  const nb::gil_scoped_release unlocked;
  create_block_mask(borrowed, function, sizes, rows, columns);
}

nb::bytes classify(const nb::tuple& context, nb::handle mask, Integer queries, Integer keys,
                   Integer tile_queries, Integer tile_keys) {
  const Context borrowed = context_from(context);
  const Function function = function_from(mask);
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

  define_tensors(module);
  define_sparse(module);
  define_tuning(module);
  module.def("attend", attend);
  module.def("attend_paged", attend_paged);
  module.def("explain_paged", [](const nb::tuple& context, const nb::tuple& arguments,
                                 const std::string& arch) {
    return fields_of(explain(context_from(context), paged_arguments_from(arguments), arch));
  });
  module.def("differentiate", differentiate);
  module.def("check", [](const nb::tuple& context, const nb::tuple& arguments) {
    check_arguments(context_from(context), arguments_from(arguments));
  });
  module.def("write_mask_bits", [](const nb::tuple& context, const nb::tuple& arguments) {
    const Context borrowed = context_from(context);
    const AttentionArguments inputs = arguments_from(arguments);
    const nb::gil_scoped_release unlocked;
    write_mask_bits(borrowed, inputs);
  });
  module.def("is_costly", [](nb::handle mask) { return is_costly(function_from(mask)); });
  module.def("explain", explain_call);
  module.def("classify", classify);
  module.def("fill_lists", fill_lists);
  module.def("result_dtype", [](nb::handle function) {
    return static_cast<int>(result_dtype(function_from(function)));
  });
  module.def("inputs_of", [](nb::handle mask) {
    const MaskInputs inputs = inputs_of(function_from(mask));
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
