// Attention in which each query lists its own blocks of keys.
//
// Head sizes are multiples of 8, up to 512. The rows of query, keys and values are dense, and start
// at multiples of 16 bytes. Results are aligned to 16 bytes. Those given as `void*` have the
// query's dtype.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "foveate/attention.h"

namespace foveate {

struct SelectedArguments {
  TensorView query;  // [B, Hq, L, E]
  TensorView key;    // [B or 1, Hkv, S, E]
  // [key's batch size, Hkv, S, Ev]. Without it, the keys are the values, and so are the local ones.
  std::optional<TensorView> value;
  // int32 or int64 [B or 1, 1 or Hkv or Hq, L, count]. Order is free, a repeat counts once, and an
  // entry that names no block is skipped.
  TensorView indices;
  std::int64_t block_size = 1;
  bool causal = true;
  // Query i sits at position i + offset. By default the last one is at the last key, of the local
  // ones if there are any. With `offsets`, int32 or int64 [B] or [B, L], those count.
  std::optional<std::int64_t> offset{};
  std::optional<TensorView> offsets{};
  std::int64_t window = 0;  // The keys at this many last positions count too.
  // What the window reads instead. They are like `key` and `value` but for their length.
  std::optional<TensorView> local_key{}, local_value{};
  std::int64_t tokens_per_key = 1;    // Under `causal`, a key is seen once all of its tokens are.
  std::optional<TensorView> sinks{};  // [Hq]
  std::optional<double> scale{};      // 1 / sqrt(E) by default.
  // Makes gradients repeatable.
  bool deterministic = false;
};

struct SelectedResults {
  void* out;   // Contiguous [B, L, Hq, Ev]: a query's heads lie together.
  float* lse;  // Contiguous [B, Hq, L]
};

void selected_attention(const Context& context, const SelectedArguments& arguments,
                        const SelectedResults& results);

struct SelectedGradients {
  TensorView out;    // [B, Hq, L, Ev]
  const float* lse;  // Contiguous [B, Hq, L], or null for zeros.

  // These are written. Each is contiguous, in its input's shape, or null without that input.
  void* query;  // But this is [B, L, Hq, E].
  void *key, *value;
  void *local_key = nullptr, *local_value = nullptr;
  float* sinks = nullptr;  // [B, Hq, L]: each row's share of its head's gradient. May be null.
};

// `results` are those of `selected_attention` on the same arguments.
void selected_attention_backward(const Context& context, const SelectedArguments& arguments,
                                 const SelectedResults& results,
                                 const SelectedGradients& gradients);

// As for `flex_attention`. The explanation's `route` says which kernels take the call.
Explanation explain(const Context& context, const SelectedArguments& arguments,
                    const std::string& arch = {}, bool backward = false);

}  // namespace foveate
