// A checked call of selected attention, and the same call as a gather.
#pragma once

#include "foveate/tensor.h"
#include "kernels/params/row_terms.h"
#include "kernels/params/selected.h"

namespace foveate {

// Tensors are [batch][head][position][column]. Their rows are dense, start at multiples of 16 bytes
// and have a multiple of 8 columns. All keys and values have one batch size: 1, or the query's.
struct Selected {
  TensorView query, key, value;
  TensorView local_key, local_value;  // Of length 0 unless `sight.has_local`.
  bool keys_are_values;               // Then each value's view is its key's.
  UserLists lists;
  int groups, count, block_size;  // There are 1, Hkv or Hq groups of lists, of `count` entries.
  Sight sight;
  Sinks sinks;
  float scale;
  bool deterministic;
  TensorView out;  // Its memory is [batch][query][head][column].
  float* lse;      // [batch][head][query]

  int batches() const { return static_cast<int>(query.sizes[0]); }
  int heads() const { return static_cast<int>(query.sizes[1]); }
  int queries() const { return static_cast<int>(query.sizes[2]); }
  int key_heads() const { return static_cast<int>(key.sizes[1]); }
  int head_size() const { return static_cast<int>(query.sizes[3]); }
  int value_size() const { return static_cast<int>(value.sizes[3]); }
  i64 rows() const { return query.sizes[0] * query.sizes[1] * query.sizes[2]; }

  // Without their memory.
  BlockSets sets() const {
    return {nullptr, nullptr, batches(), rows() > 0 ? groups : 0, queries(), count, block_size};
  }
};

// Every entry of each gradient is to be written.
struct SelectedBackward {
  TensorView d_out;
  TensorView d_query;  // Laid out as `out` is.
  // These are contiguous. If the keys are the values, a key's gradient is the sum of both, and the
  // values' have no memory.
  TensorView d_key, d_value, d_local_key, d_local_value;
  RowInputs rows;
};

// As [batch][position][head][column].
TensorView with_queries_first(TensorView tensor);

struct Gather;
struct GatherGradients;
Gather gather_of(const Selected& call, const BlockSets& sets);
GatherGradients gather_gradients_of(const Selected& call, const SelectedBackward& backward);

}  // namespace foveate
