// DeepSeek's lightning indexer, and exact top-k.
//
// Both write contiguous int32 indices in ascending order, padded with -1. Ties go to the lower
// index, and NaN ranks highest.
#pragma once

#include "foveate/sparse_mla.h"

namespace foveate {

// The rows of q and k are dense, and start and end at multiples of 16 bytes.
struct IndexerArguments {
  TensorView q;        // [B, S, Hi, Di]
  TensorView k;        // [B, Skv, Di], or with a block table [pages, page size, Di].
  TensorView weights;  // fp32 [B, S, Hi]
  std::int64_t topk;
  Causality causality{};
  std::optional<TensorView> k_scale{};           // fp32, with k's first two axes.
  std::optional<TensorView> k_start{}, k_end{};  // int32 or int64 [B] or [B, S]
  std::optional<TensorView> block_table{};       // int32 [B, most pages]
  bool return_slots = false;
};

// `chosen` is [B, S, topk].
void indexer_topk(const Context& context, const IndexerArguments& arguments, int* chosen);

// `scores` is fp32 [rows, length] with dense rows, and `chosen` is [rows, k].
void topk(const Context& context, const TensorView& scores, std::int64_t k, int* chosen);

}  // namespace foveate
