// Programmable attention for serving, on a paged cache that is read in place.
#pragma once

#include <variant>

#include "foveate/attention.h"

namespace foveate {

// What a value in an e4m3 cache is multiplied by to give the real one: a number, or fp32 with one
// entry or one for each key head. Such a cache needs it, and no other takes it.
using Scale = std::variant<double, TensorView>;

struct PagedArguments {
  TensorView query;        // [B, Hq, L, E] or, with `cu_seqlens_q`, [tokens, Hq, E].
  TensorView key_cache;    // [pages, page size, Hkv, E], in query's dtype or in e4m3.
  TensorView value_cache;  // [pages, page size, Hkv, Ev]
  TensorView block_table;  // int32 [B, most pages]
  TensorView seq_lens;     // int32 [B]
  // They see the request as b, and positions. A request's last query is at its last key.
  std::optional<Function> score_mod{}, mask_mod{};
  std::optional<TensorView> sinks{};         // [Hq]
  std::optional<double> scale{};             // 1 / sqrt(E) by default.
  std::optional<TensorView> cu_seqlens_q{};  // int32 [B + 1]
  std::optional<std::int64_t> max_query_len{};
  bool deterministic = false;  // A request's result then does not depend on its batch.
  std::optional<Scale> key_scale{}, value_scale{};
  Precision precision = Precision::kInputs;  // For prefill.
};

// `out` is like query, with Ev as its last axis, which is dense. `lse` is contiguous, with one
// value for each row of it, or null.
void paged_attention(const Context& context, const PagedArguments& arguments, const TensorView& out,
                     float* lse = nullptr);

// What that would do for the longest queries, on the context's device or on a GPU of `arch`. It
// counts no tiles.
Explanation explain(const Context& context, const PagedArguments& arguments,
                    const std::string& arch = {});

struct AppendArguments {
  TensorView key, value;              // [tokens, Hkv, E] and [tokens, Hkv, Ev]
  TensorView key_cache, value_cache;  // As above. They are written.
  TensorView slots;                   // int32 or int64 [tokens]: page * page size + row, or -1.
  std::optional<Scale> key_scale{}, value_scale{};
};

// It skips a slot of -1, and saturates at e4m3's largest value.
void append_to_cache(const Context& context, const AppendArguments& arguments);

}  // namespace foveate
