// The indexers of sparse models, such as DeepSeek's lightning indexer, and exact top-k.
//
// Both write contiguous int32 indices in ascending order, padded with -1. Ties go to the lower
// index, and NaN ranks highest.
#pragma once

#include "foveate/sparse_mla.h"

namespace foveate {

// What a head adds to a key's score, from the product of their rows.
enum class IndexActivation : std::uint8_t {
  kRelu,     // weight * max(product, 0)
  kLinear,   // weight * product
  kSoftmax,  // exp(scale * product - lse)
};

// The rows of q and k are dense, and start and end at multiples of 16 bytes.
struct IndexerArguments {
  TensorView q;  // [B, S, Hi, Di]
  // [B, Skv, Di] or [B, Skv, groups, Di]. With a block table, the first two are pages and rows.
  TensorView k;
  std::optional<TensorView> weights;  // fp32 [B, S, Hi], or else 1.
  std::int64_t topk;
  Causality causality{};
  std::optional<TensorView> k_scale{};           // fp32, with all of k's axes but the last.
  std::optional<TensorView> k_start{}, k_end{};  // int32 or int64 [B] or [B, S]
  std::optional<TensorView> block_table{};       // int32 [B, most pages]
  bool return_slots = false;

  std::int64_t groups = 1;  // Of consecutive heads. Each has a list of its own.
  std::int64_t tokens_per_key = 1;
  std::int64_t block_size = 1;                     // A list names blocks of this many keys,
  bool sum_blocks = false;                         // which score their keys' maximum, or their sum.
  std::int64_t init_blocks = 0, local_blocks = 0;  // The first and last are always among topk.
  bool tail = false;  // The query's own block, while it is incomplete, comes on top of topk.
  IndexActivation activation = IndexActivation::kRelu;
  std::optional<TensorView> lse{};  // fp32 [B, S, Hi], for the softmax,
  std::optional<double> scale{};    // as is this. Defaults to Di^-0.5.
};

// `chosen` is [B, groups, S, topk], with one more entry for a tail.
void indexer_topk(const Context& context, const IndexerArguments& arguments, int* chosen);

// `scores` is fp32 [rows, length] with dense rows, and `chosen` is [rows, k].
void topk(const Context& context, const TensorView& scores, std::int64_t k, int* chosen);

}  // namespace foveate
