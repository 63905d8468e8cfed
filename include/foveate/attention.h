// Programmable attention.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "foveate/block_mask.h"

namespace foveate {

struct Dropout {
  double probability;
  TensorView seed;  // Two random int32.
};

// What the forward pass multiplies in. kFp8 is int8 for the scores and e4m3 for the output, where
// the device and the call allow it. `explain` says whether they do.
enum class Precision { kInputs, kFp8 };

struct AttentionArguments {
  TensorView query;  // [B, Hq, L, E]
  TensorView key;    // [B or 1, Hkv, S, E]
  TensorView value;  // [B or 1, Hkv, S, Ev]
  std::optional<Function> score_mod, mask_mod;
  std::optional<BlockMask> block_mask;
  std::optional<TensorView> sinks;  // [Hq]
  std::optional<double> scale;      // 1 / sqrt(E) by default.
  bool enable_gqa = false;
  std::string config;  // As `explain` reports it, or empty for the default.
  std::optional<Dropout> dropout{};
  std::optional<TensorView> mask_bits{};  // That `write_mask_bits` has filled for these arguments.
  // Calls that give the same number, other than 0, promise that the mask's tensors have not changed
  // between them. On a GPU they share one plan.
  std::uint64_t mask_snapshot = 0;
  Precision precision = Precision::kInputs;
};

struct AttentionResults {
  TensorView out;        // [B, Hq, L, Ev], with the last axis dense.
  float* lse = nullptr;  // Contiguous [B, Hq, L], or null. So is `max_scores`.
  float* max_scores = nullptr;
  // The largest weight in each square block, before dropout and without the sinks. Contiguous
  // [B, Hq, query blocks, key blocks], or null. The block is a multiple of 16.
  float* block_maxima = nullptr;
  std::int64_t pooled_block = 0;
};

// Throws what `flex_attention` would for these dtypes, shapes and devices.
void check_arguments(const Context& context, const AttentionArguments& arguments);

// Evaluates a mask that `is_costly` once, for all heads and both passes. It fills `mask_bits`:
// dense uint8 of any length, aligned to 8 bytes. A partial tile of 64 x 64 takes 512, and those
// that do not fit are evaluated as usual.
void write_mask_bits(const Context& context, const AttentionArguments& arguments);
bool is_costly(const Function& mask);
constexpr std::int64_t kMostMaskBitsBytes = 32 << 20;  // What Foveate takes by itself.

void flex_attention(const Context& context, const AttentionArguments& arguments,
                    const AttentionResults& results);

struct AttentionGradients {
  TensorView out;
  const float* lse = nullptr;  // Contiguous, or null for zeros.

  // These are written. Their last axis is dense, and key and value have one batch size.
  TensorView query{}, key{}, value{};
  float* sinks = nullptr;     // [B, Hq, L]: each row's share of its head's gradient. May be null.
  float* captured = nullptr;  // Those of `score_mod`'s trainable tensors, dense and end to end.

  bool deterministic = false;

  // For calls that each have only some of the keys that `results` came from, as in context
  // parallelism: contiguous [B, Hq, L, 3], and zero at first. Call for each part with
  // `only_row_sums`, which makes no gradients, and then for each part without. If the first call
  // leaves all zeros, so would the others of its round.
  float* row_sums = nullptr;
  bool only_row_sums = false;
};

// `results` are those of `flex_attention` on the same arguments, with `lse`.
void flex_attention_backward(const Context& context, const AttentionArguments& arguments,
                             const AttentionResults& results, const AttentionGradients& gradients);

// Each has the dtype and shape of the tensor that it is the tangent of.
struct AttentionTangents {
  TensorView query, key, value;
  std::optional<TensorView> sinks{};  // Zeros by default.
  // Those of `score_mod`'s trainable tensors, dense and end to end.
  const float* captured = nullptr;

  // These are written, as in AttentionResults.
  TensorView out{};
  float* lse = nullptr;
};

// `flex_attention` and its forward-mode derivative, in one pass. On a GPU, head sizes may be at
// most 256.
void flex_attention_jvp(const Context& context, const AttentionArguments& arguments,
                        const AttentionResults& results, const AttentionTangents& tangents);

struct TileCounts {
  std::int64_t empty = 0, partial = 0, full = 0;
};

struct Explanation {
  std::string backend{}, config{};
  std::vector<std::string> configs{};  // All that could be pinned for this call.
  int tile_queries = 0, tile_keys = 0;
  int packed_heads = 1, splits = 1;
  int registers = 0, spilled_bytes = 0, shared_bytes = 0;
  bool serialized_matmuls = false, wide_integers = false;
  TileCounts tiles{};  // Over all batches and heads.
  std::string source{};
  std::string why_unsplit{};  // In the backward pass on a GPU, if `splits` is 1.
  int grid_line = 0;          // If a tile's queries are a patch of a grid, the length of its lines.
  std::string why_config{};
  std::string route{};  // For `selected_attention`.
  Precision precision = Precision::kInputs;
};

// What `flex_attention` would do. With `arch`, such as "sm_90a", what it would do on such a GPU.
// With `backward`, the same for the backward pass, where resources are those of its worst kernel.
Explanation explain(const Context& context, const AttentionArguments& arguments,
                    const std::string& arch = {}, bool backward = false,
                    bool deterministic = false);
Explanation explain_jvp(const Context& context, const AttentionArguments& arguments,
                        const std::string& arch = {});

}  // namespace foveate
