#include "src/cpu/append.h"

#include "src/common/dtype.h"
#include "src/cpu/parallel.h"

namespace foveate::cpu {
namespace {

template <class Element, class Stored>
void append_head(const AppendParams& params, const AppendedRows& rows, int head, float scale) {
  const i64 from_stride = rows.from_strides[2], to_stride = rows.to_strides[3];
  const int columns = rows.columns;
  for (i64 token = 0; token < params.tokens; ++token) {
    const i64 slot = params.slot_of(token, true);
    if (slot == AppendParams::kSkipped) continue;
    const auto* from = AppendParams::source<Element>(rows, token, head);
    auto* to = params.target<Stored>(rows, slot, head);
    for (int i = 0; i < columns; ++i) {
      to[i * to_stride] = to_cache<Stored>(from[i * from_stride], scale);
    }
  }
}

}  // namespace

void run_append(DType dtype, bool quantizes, const AppendParams& params, int threads) {
  constexpr i64 kChunksWorthThreads = 1 << 12;
  params.scales.check(0, 1, params.alarm);
  if (params.tokens * params.chunks_per_token() < kChunksWorthThreads) threads = 1;
  const auto append = with_float_type(dtype, [&]<class Element>() {
    return quantizes ? append_head<Element, Float8E4M3> : append_head<Element, Element>;
  });
  share_items(threads, i64{2} * params.scales.key_heads, [&] {
    return [&](i64 item) {
      const int head = static_cast<int>(item / 2);
      if (item % 2 == 0) return append(params, params.keys, head, params.scales.keys.of(head));
      append(params, params.values, head, params.scales.values.of(head));
    };
  });
}

}  // namespace foveate::cpu
