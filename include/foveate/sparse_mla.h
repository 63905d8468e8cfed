// DeepSeek's sparse attention, where each query names its own keys.
//
// The rows of floating-point inputs are dense, and start and end at multiples of 16 bytes. Results
// are contiguous and aligned to 16 bytes. Those given as `void*` have q's dtype.
#pragma once

#include <cstdint>
#include <optional>

#include "foveate/context.h"

namespace foveate {

// Query s sits at position s + offset. With `offsets`, int32 or int64 [B] or [B, S], those count.
struct Causality {
  bool causal = true;
  std::int64_t offset = 0;
  std::optional<TensorView> offsets{};
};

// More keys under the same softmax. Each tensor is like its namesake below.
struct ExtraCache {
  TensorView cache, indices;
  std::optional<TensorView> topk_length{};
};

struct SparseArguments {
  TensorView q;  // [B, S, H, D]
  // [B, Skv, G, D]. If `paged`, [pages, page size, 1, D], or in the place of D, 656 bytes for 576
  // and DeepSeek V4's 584 for 512. Each of V4's pages is dense, and starts at a multiple of 8
  // bytes.
  TensorView kv;
  TensorView indices;  // int32 [B, S, G, topk] or [B, S, topk]
  Causality causality{};
  std::optional<TensorView> topk_length{};  // int32 or int64 [B] or [B, S]
  std::optional<TensorView> sinks{};        // [H]
  std::optional<double> scale{};            // 1 / sqrt(D) by default.
  bool paged = false;
  // Makes gradients repeatable, and each query's result independent of the others.
  bool deterministic = false;
  std::optional<ExtraCache> extra{};  // Only if `paged`.
};

struct SparseResults {
  void* out;                    // [B, S, H, 512]. May be null.
  float* lse;                   // [B, S, H]
  float* max_scores = nullptr;  // The same. May be null.
};

// D is 576 or 512.
void sparse_mla(const Context& context, const SparseArguments& arguments,
                const SparseResults& results);

// Dense MLA: each query has all of its request's keys.
struct DecodeArguments {
  TensorView q;                       // [B, Sq, H, D], with D 576 or 512.
  TensorView cache;                   // [pages, page size, G, D]
  TensorView block_table;             // int32 [B, most pages]
  TensorView seq_lens;                // int32 [B]
  bool causal = true;                 // A request's last query is at its last key.
  std::optional<TensorView> sinks{};  // [H]
  std::optional<double> scale{};      // 1 / sqrt(D) by default.
  bool deterministic = false;         // A request's result then does not depend on its batch.
};

// `out` is [B, Sq, H, 512] and `lse` is [B, Sq, H].
void mla_decode(const Context& context, const DecodeArguments& arguments, void* out, float* lse);

struct SparseGradients {
  TensorView out;
  const float* lse;  // Null for zeros.

  // These are written.
  void *q, *kv;
  float* sinks;  // [B, S, H]: each row's share of its head's gradient. May be null.
};
void sparse_mla_backward(const Context& context, const SparseArguments& arguments,
                         const SparseResults& results, const SparseGradients& gradients);

// From [rows, 576] to rows of 656 bytes: 512 e4m3, 4 fp32 scales, 64 bf16.
void quantize_mla_cache(const Context& context, const TensorView& kv, void* cache);

// The two sides of the indexer's loss, for G = 1: its scores, and the attention weights averaged
// over the heads. Both are [B, S, topk], and only slots that count are written. `index` is like
// `attention` but for q and kv, which are the indexer's, with D up to 256. `weights` is [B, S, Hi].
void index_scores_and_targets(const Context& context, const SparseArguments& index,
                              const SparseArguments& attention, const float* weights, float* scores,
                              float* targets);

// Either side alone, each on slots of its own. Without `rectifies` the score has no relu.
void index_scores(const Context& context, const SparseArguments& index, const float* weights,
                  float* scores, bool rectifies = true);
// With `lse` [B, S, H], D may be any multiple of 8 up to 576. If it is null, it is the slots' own.
void mean_attention_weights(const Context& context, const SparseArguments& attention,
                            const float* lse, float* targets);

struct IndexGradients {
  const float* scores;

  // These are written.
  void *q, *kv;
  float* weights;
};
void index_scores_backward(const Context& context, const SparseArguments& index,
                           const float* weights, const IndexGradients& gradients,
                           bool rectifies = true);

}  // namespace foveate
