// All of a call that may decide how it is launched, as a value without the addresses of tensors.
// Rules see nothing else, so a launch that was prepared for an equal problem is never stale.
#pragma once

#include <optional>
#include <string>

#include "foveate/block_mask.h"
#include "src/expr/grain.h"
#include "src/expr/program.h"

namespace foveate {

// It may outlive its program, but only to be compared.
struct ProgramRef {
  const Program* program = nullptr;
  u64 id = 0;

  bool operator==(const ProgramRef& other) const { return id == other.id; }
};

// A call's functions, without their numbers and tensors.
struct Programs {
  ProgramRef mask, score, dropout;
  Dependence mask_varies;
  i64 heads_alike;  // Each so many heads have the same mask. With 0, all have.
  bool masked;
  bool mask_may_change;  // Between calls with the same numbers and addresses.

  bool operator==(const Programs&) const = default;
};

// Below these, a launch is so short that fewer compilations matter more than its best kernel.
constexpr i64 kManyRows = 1 << 16, kManyPairs = 1 << 28;

inline bool is_long(MaskShape shape) {
  const i64 rows = shape.batches * shape.heads * shape.queries;
  return rows >= kManyRows || shape.keys >= kManyPairs / rows;
}

struct AttentionProblem {
  MaskShape shape;
  Programs programs;
  Grain grain;
  std::optional<i64> band;  // The mask's, if it shows one and the launch is long.
  DType dtype;
  int head_size, value_size;
  int page_size;  // Or 0.
  i64 key_heads;
  i64 requests;            // Of a varlen call. Otherwise the batches.
  i64 pooled_block;        // Or 0.
  int bias_bytes;          // Of an entry of the call's bias, or 0.
  Dependence bias_varies;  // What its slice follows from.
  bool varlen, plain_score, has_mask_bits, has_ends, may_hide_pages, batch_invariant;
  bool e4m3_keys;  // And values.
  bool tangents;
  bool in_step;  // See StepPlans.
  std::string config;

  bool operator==(const AttentionProblem&) const = default;

  bool masked() const { return programs.masked; }
  bool drops() const { return programs.dropout.program != nullptr; }
  bool paged() const { return page_size > 0; }
  bool pools() const { return pooled_block > 0; }
  bool may_split() const { return !pools() && !tangents; }
  i64 rows() const { return shape.batches * shape.heads * shape.queries; }
  bool is_long() const { return foveate::is_long(shape); }
  int heads_per_key_head() const { return static_cast<int>(shape.heads / key_heads); }
};

struct GradientProblem : AttentionProblem {
  Programs by_query, by_key;
  i64 key_batches, captured_count;
  bool derives_score, deterministic;
  bool adds_row_sums, has_row_sums;  // See PartialKeys.
  bool trains_bias;

  bool operator==(const GradientProblem&) const = default;

  // For tiles whose rows are queries or, transposed, keys.
  const Programs& programs_by(bool key) const { return key ? by_key : by_query; }
  MaskShape shape_by(bool key) const {
    return key ? MaskShape{shape.batches, shape.heads, shape.keys, shape.queries} : shape;
  }
};

}  // namespace foveate
