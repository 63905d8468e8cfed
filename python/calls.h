// Reads Python's calls, which are named tuples, and the tensors and tapes in them.
#pragma once

#include <vector>

#include "foveate/indexer.h"
#include "foveate/paged_attention.h"
#include "foveate/selected_attention.h"
#include "python/conversions.h"

namespace foveate {

// What it returns is valid while it and the call live: it holds the copies that it had to make.
class CallReader {
 public:
  AttentionArguments attention(nb::handle call);
  PagedArguments paged(nb::handle call, bool deterministic);
  AppendArguments append(nb::handle call);
  SparseArguments gather(nb::handle call);
  DecodeArguments decode(nb::handle call);
  SelectedArguments selected(nb::handle call);
  IndexerArguments indexer(nb::handle call);
  Function function(nb::handle tape);
  // Counts and indices, then perhaps the full ones.
  BlockMask blocks(nb::handle block_size, nb::handle lists);
  // The tensor, or a copy if the sparse kernels cannot read its rows in place.
  TensorView rows(nb::handle tensor, nb::handle name);

  bool has_copies() const { return !copies_.empty(); }

 private:
  TensorView tensor(nb::handle tensor, nb::handle name);
  // As `rows`, for a cache of MLA, where DeepSeek V4's has other rules.
  TensorView pages(nb::handle tensor, nb::handle name);
  TensorView readable(nb::handle tensor, nb::handle name, bool (*is_readable)(const TensorView&));
  TensorView field(nb::handle call, nb::handle name);
  std::optional<TensorView> optional_field(nb::handle call, nb::handle name);
  std::optional<Function> optional_function(nb::handle tape);
  // From whichever of the two fields is not None.
  std::optional<Scale> scale(nb::handle call, nb::handle number, nb::handle tensor);
  Causality causality(nb::handle call);

  std::vector<nb::object> copies_;
};

// `code` has four integers to each instruction. Its numbers are zeros, and it has no tensors.
Function structure_from(nb::handle code, int result, std::size_t numbers);
Function structure_from(nb::handle tape);

nb::dict fields_of(const Explanation& found);

// The recorder names its class when it is imported.
void set_tape_type(nb::handle type);
// In any nesting of tuples, lists and tapes.
nb::list tensors_in(nb::handle values);

}  // namespace foveate
