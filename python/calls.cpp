#include "python/calls.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <span>

#include "src/common/dtype.h"
#include "src/ops/sparse_checks.h"

namespace foveate {
namespace {

nb::handle tape_type;

// A number may also be a one-element CPU tensor, which is read now.
Number number_from(nb::handle value) {
  if (PyLong_Check(value.ptr())) return integer(nb::int_(value));
  if (PyFloat_Check(value.ptr())) return nb::cast<double>(value);
  return number_from(value.attr("item")());
}

// Of a tuple or a list.
std::span<PyObject*> items_of(const nb::object& sequence) {
  if (!PyTuple_Check(sequence.ptr()) && !PyList_Check(sequence.ptr())) throw nb::cast_error();
  return {PySequence_Fast_ITEMS(sequence.ptr()),
          static_cast<std::size_t>(PySequence_Fast_GET_SIZE(sequence.ptr()))};
}

void collect(nb::list& tensors, const nb::object& value) {
  if (value.is_none()) return;
  if (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) {
    for (PyObject* item : items_of(value)) collect(tensors, nb::borrow(item));
  } else if (is_instance(value, pytorch().tensor)) {
    tensors.append(value);
  } else if (is_instance(value, tape_type)) {
    for (const nb::handle part : {"tensors"_name, "numbers"_name, "bits"_name}) {
      collect(tensors, value.attr(part));
    }
  }
}

bool has_aligned_rows(const TensorView& view) {
  constexpr Integer kAlignment = 16;
  auto offsets = reinterpret_cast<Integer>(view.data);
  for (int axis = 0; axis + 1 < view.rank; ++axis) {
    offsets |= view.strides[axis] * size_of(view.dtype);
  }
  return view.rank == 0 || (view.strides[view.rank - 1] == 1 && offsets % kAlignment == 0);
}

Precision precision_of(nb::handle call) {
  const nb::object name = call.attr("precision"_name);
  if (name.is_none()) return Precision::kInputs;
  if (!name.equal("fp8"_name)) throw ValueError(R"(precision must be "fp8" or None)");
  return Precision::kFp8;
}

}  // namespace

AttentionArguments CallReader::attention(nb::handle call) {
  const nb::object mask = call.attr("mask"_name), lists = call.attr("block_lists"_name);
  AttentionArguments arguments{field(call, "query"_name),
                               field(call, "key"_name),
                               field(call, "value"_name),
                               optional_function(call.attr("score"_name)),
                               optional_function(mask),
                               nb::len(lists) == 0
                                   ? std::nullopt
                                   : std::optional(blocks(call.attr("block_size"_name), lists)),
                               optional_field(call, "sinks"_name),
                               nb::cast<std::optional<double>>(call.attr("scale"_name)),
                               nb::cast<bool>(call.attr("enable_gqa"_name)),
                               nb::cast<std::string>(call.attr("config"_name))};
  arguments.precision = precision_of(call);
  if (const auto seed = optional_field(call, "seed"_name)) {
    arguments.dropout = Dropout{nb::cast<double>(call.attr("dropout_p"_name)), *seed};
  }
  if (!mask.is_none()) {
    arguments.mask_snapshot = integer(mask.attr("snapshot"_name));
    const nb::object bits = mask.attr("bits"_name);
    if (!bits.is_none()) arguments.mask_bits = tensor(bits, "the mask's bits"_name);
  }
  return arguments;
}

PagedArguments CallReader::paged(nb::handle call, bool deterministic) {
  return {field(call, "query"_name),
          field(call, "key_cache"_name),
          field(call, "value_cache"_name),
          field(call, "block_table"_name),
          field(call, "seq_lens"_name),
          optional_function(call.attr("score"_name)),
          optional_function(call.attr("mask"_name)),
          optional_field(call, "sinks"_name),
          nb::cast<std::optional<double>>(call.attr("scale"_name)),
          optional_field(call, "cu_seqlens_q"_name),
          nb::cast<std::optional<Integer>>(call.attr("max_query_len"_name)),
          deterministic,
          scale(call, "key_scale"_name, "key_scales"_name),
          scale(call, "value_scale"_name, "value_scales"_name),
          precision_of(call)};
}

AppendArguments CallReader::append(nb::handle call) {
  return {field(call, "key"_name),
          field(call, "value"_name),
          field(call, "key_cache"_name),
          field(call, "value_cache"_name),
          field(call, "slots"_name),
          scale(call, "key_scale"_name, "key_scales"_name),
          scale(call, "value_scale"_name, "value_scales"_name)};
}

std::optional<Scale> CallReader::scale(nb::handle call, nb::handle number, nb::handle tensor) {
  if (const nb::object entries = call.attr(tensor); !entries.is_none()) {
    return this->tensor(entries, number);
  }
  return nb::cast<std::optional<double>>(call.attr(number));
}

SparseArguments CallReader::gather(nb::handle call) {
  const bool paged = nb::cast<bool>(call.attr("paged"_name));
  const nb::object kv = call.attr("kv"_name), extra = call.attr("extra_cache"_name);
  SparseArguments arguments{rows(call.attr("q"_name), "q"_name),
                            paged ? pages(kv, "cache"_name) : rows(kv, "kv"_name),
                            field(call, "indices"_name),
                            causality(call),
                            optional_field(call, "topk_length"_name),
                            optional_field(call, "sinks"_name),
                            nb::cast<std::optional<double>>(call.attr("scale"_name)),
                            paged,
                            is_deterministic()};
  if (!extra.is_none()) {
    arguments.extra = {pages(extra, "extra_cache"_name), field(call, "extra_indices"_name),
                       optional_field(call, "extra_topk_length"_name)};
  }
  return arguments;
}

DecodeArguments CallReader::decode(nb::handle call) {
  return {rows(call.attr("q"_name), "q"_name),
          rows(call.attr("cache"_name), "cache"_name),
          field(call, "block_table"_name),
          field(call, "seq_lens"_name),
          nb::cast<bool>(call.attr("causal"_name)),
          optional_field(call, "sinks"_name),
          nb::cast<std::optional<double>>(call.attr("scale"_name)),
          is_deterministic()};
}

SelectedArguments CallReader::selected(nb::handle call) {
  const auto optional_rows = [&](nb::handle field, nb::handle name) {
    const nb::object value = call.attr(field);
    return value.is_none() ? std::nullopt : std::optional(rows(value, name));
  };
  const nb::object offsets = call.attr("offsets"_name);
  return {rows(call.attr("query"_name), "query"_name),
          rows(call.attr("key"_name), "key"_name),
          optional_rows("value"_name, "value"_name),
          field(call, "indices"_name),
          integer(call.attr("block_size"_name)),
          nb::cast<bool>(call.attr("causal"_name)),
          nb::cast<std::optional<Integer>>(call.attr("offset"_name)),
          offsets.is_none() ? std::nullopt : std::optional(tensor(offsets, "q_offset"_name)),
          integer(call.attr("window"_name)),
          optional_rows("local_key"_name, "local's key"_name),
          optional_rows("local_value"_name, "local's value"_name),
          integer(call.attr("tokens_per_key"_name)),
          optional_field(call, "sinks"_name),
          nb::cast<std::optional<double>>(call.attr("scale"_name)),
          is_deterministic()};
}

IndexerArguments CallReader::indexer(nb::handle call) {
  const auto number = [&](nb::handle name) { return integer(call.attr(name)); };
  const auto says = [&](nb::handle name, nb::handle word) { return call.attr(name).equal(word); };
  const IndexActivation unrectified = says("activation"_name, "softmax"_name)
                                          ? IndexActivation::kSoftmax
                                          : IndexActivation::kLinear;
  return {rows(call.attr("q"_name), "q"_name),
          rows(call.attr("k"_name), "k"_name),
          optional_field(call, "weights"_name),
          number("topk"_name),
          causality(call),
          optional_field(call, "k_scale"_name),
          optional_field(call, "k_start"_name),
          optional_field(call, "k_end"_name),
          optional_field(call, "block_table"_name),
          nb::cast<bool>(call.attr("return_slots"_name)),
          call.attr("groups"_name).is_none() ? 1 : number("groups"_name),
          number("tokens_per_key"_name),
          number("block_size"_name),
          says("block_score"_name, "sum"_name),
          number("init_blocks"_name),
          number("local_blocks"_name),
          nb::cast<bool>(call.attr("tail"_name)),
          says("activation"_name, "relu"_name) ? IndexActivation::kRelu : unrectified,
          optional_field(call, "lse"_name),
          nb::cast<std::optional<double>>(call.attr("scale"_name))};
}

Causality CallReader::causality(nb::handle call) {
  const nb::object offsets = call.attr("offsets"_name);
  return {nb::cast<bool>(call.attr("causal"_name)), integer(call.attr("offset"_name)),
          offsets.is_none() ? std::nullopt : std::optional(tensor(offsets, "q_offset"_name))};
}

Function CallReader::function(nb::handle tape) {
  Function function = structure_from(tape);
  const nb::object numbers = tape.attr("numbers"_name), tensors = tape.attr("tensors"_name);
  std::ranges::transform(items_of(numbers), function.numbers.begin(), number_from);
  for (const nb::handle captured : items_of(tensors)) {
    function.tensors.push_back(tensor(captured, "a captured tensor"_name));
  }
  return function;
}

BlockMask CallReader::blocks(nb::handle block_size, nb::handle lists) {
  const auto list = [&](int first) {
    return BlockList{tensor(lists[first], "block_mask"_name),
                     tensor(lists[first + 1], "block_mask"_name)};
  };
  BlockMask blocks{integer(block_size[0]), integer(block_size[1]), list(0), {}};
  if (nb::len(lists) > 2) blocks.full = list(2);
  return blocks;
}

TensorView CallReader::tensor(nb::handle tensor, nb::handle name) {
  HeldView held = describe(tensor, name);
  if (!held.tensor.is(tensor)) copies_.push_back(std::move(held.tensor));
  return held.view;
}

TensorView CallReader::readable(nb::handle tensor, nb::handle name,
                                bool (*is_readable)(const TensorView&)) {
  HeldView held = describe(tensor, name);
  if (!is_readable(held.view)) {
    const nb::object packed = pytorch().torch.attr("contiguous_format"_name);
    held = describe_own(held.tensor.attr("clone"_name)(nb::arg("memory_format") = packed), name);
  }
  if (!held.tensor.is(tensor)) copies_.push_back(std::move(held.tensor));
  return held.view;
}

TensorView CallReader::rows(nb::handle tensor, nb::handle name) {
  return readable(tensor, name, has_aligned_rows);
}

TensorView CallReader::pages(nb::handle tensor, nb::handle name) {
  return readable(tensor, name, [](const TensorView& view) {
    const bool of_v4 = holds_bytes(view) && view.sizes[3] == kV4KeyBytes;
    return of_v4 ? has_v4_pages(view) : has_aligned_rows(view);
  });
}

TensorView CallReader::field(nb::handle call, nb::handle name) {
  return tensor(call.attr(name), name);
}

std::optional<TensorView> CallReader::optional_field(nb::handle call, nb::handle name) {
  const nb::object value = call.attr(name);
  if (value.is_none()) return std::nullopt;
  return tensor(value, name);
}

std::optional<Function> CallReader::optional_function(nb::handle tape) {
  if (tape.is_none()) return std::nullopt;
  return function(tape);
}

Function structure_from(nb::handle code, int result, std::size_t numbers) {
  const std::span<PyObject*> fields = items_of(nb::borrow(code));
  Function function{{}, result, std::vector<Number>(numbers), {}};
  function.code.reserve(fields.size() / 4);
  for (std::size_t at = 0; at + 4 <= fields.size(); at += 4) {
    function.code.push_back(
        {integer(fields[at]),
         {integer(fields[at + 1]), integer(fields[at + 2]), integer(fields[at + 3])}});
  }
  return function;
}

Function structure_from(nb::handle tape) {
  const nb::object numbers = tape.attr("numbers"_name);
  return structure_from(tape.attr("code"_name), nb::cast<int>(tape.attr("result"_name)),
                        nb::len(numbers));
}

nb::dict fields_of(const Explanation& found) {
  nb::dict fields;
  fields["backend"] = found.backend;
  fields["route"] = found.route;
  fields["precision"] =
      found.precision == Precision::kFp8 ? nb::object(nb::str("fp8")) : nb::none();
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

void set_tape_type(nb::handle type) { tape_type = type.inc_ref(); }

nb::list tensors_in(nb::handle values) {
  nb::list tensors;
  collect(tensors, nb::borrow(values));
  return tensors;
}

}  // namespace foveate
