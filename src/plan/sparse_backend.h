// What a device must do where each query has its own keys. Arguments have been checked.
#pragma once

#include "foveate/attention.h"
#include "foveate/indexer.h"
#include "kernels/params/cache_slots.h"
#include "kernels/params/gather.h"
#include "kernels/params/indexer.h"
#include "src/plan/selected.h"

namespace foveate {

// A call in which each query gathers its keys. Any size may be 0.
struct Gather {
  TensorView q;
  KeyRows keys;
  RowFormat format;
  int value_columns;  // A value is this many of its key's first entries. 0 for the indexer.
  i64 key_batches;    // 1 for a paged cache.
  int groups;
  Selection selection;
  Sinks sinks;
  float scale;
  bool deterministic;
  // With this, `keys` is not used, and `selection` gives only the numbers of slots and keys.
  std::optional<SelectedKeys> selected{};
  bool own_values = false;  // Whether they have rows apart from the keys'.
  float index_floor = 0;    // As in GatherParams.
  std::optional<SecondCache> second{};
  std::optional<DenseKeys>
      dense{};  // With this, `selection` gives only the numbers of slots and keys.

  SlotSource source() const {
    if (dense) return SlotSource::kPages;
    return second ? SlotSource::kTwoLists : SlotSource::kOneList;
  }
  int slots() const { return selection.slots + (second ? second->selection.slots : 0); }
  i64 queries() const { return q.sizes[0] * q.sizes[1]; }
  i64 rows() const { return queries() * q.sizes[2]; }
  i64 key_rows() const {
    return selected ? selected->rows() : key_batches * selection.horizon.keys * groups;
  }
  int heads_per_group() const { return static_cast<int>(q.sizes[2] / groups); }
  int columns() const { return static_cast<int>(q.sizes[3]); }
  // The online softmax needs a positive factor. Any other scale is applied to the scores before it.
  float softmax_factor() const { return scale > 0 ? scale : 1; }
};

// The gradients of either kind of gather: of attention, or of the indexer's scores.
struct GatherGradients {
  void* d_query;
  JoinedGradients d_keys;

  TensorView out{}, d_out{};
  RowInputs rows{};

  const float *weights = nullptr, *d_scores = nullptr;
  float* d_weights = nullptr;

  JoinedGradients d_values{};

  bool of_attention() const { return d_out.rank > 0; }
  GatherJob job() const {
    return of_attention() ? GatherJob::kDifferentiate : GatherJob::kDifferentiateScores;
  }
};

// It has at least one query, and its lists have at least one entry.
struct Indexing {
  TensorView q;
  TensorView k;  // [1 or groups, pages, rows, size]
  int groups;
  IndexActivation activation;
  StridedFloats<3> per_head, scales;  // As in IndexerParams.
  float softmax_scale;
  Candidates candidates;
  Pages pages;
  bool as_slots;
  ListRule rule;
  BlockPooling pooling;
  int* chosen;
  Alarm alarm{};

  int heads() const { return static_cast<int>(q.sizes[2] / groups); }
};

class SparseBackend {
 public:
  virtual ~SparseBackend() = default;

  // These two take a call with at least one row.
  virtual void attend(const Gather& call, const SparseResults& results) = 0;
  virtual void sum_heads(const Gather& call, GatherJob job, const float* per_row,
                         float* per_slot) = 0;
  virtual void differentiate(const Gather& call, const GatherGradients& gradients) = 0;

  // The first and the last take a call with at least one row.
  virtual void attend(const Selected& call) = 0;
  virtual void differentiate(const Selected& call, const SelectedBackward& backward) = 0;
  virtual Explanation describe(const Selected& call, const SelectedBackward* backward) = 0;

  virtual void quantize(DType dtype, const QuantizeParams& params) = 0;
  virtual void index(const Indexing& call) = 0;
  virtual void select(const SelectParams& params) = 0;
};

}  // namespace foveate
