// A warp's two matmuls with a strip of keys. An e4m3 strip is widened in registers, in whichever
// order of columns costs least: the query is loaded in that order, and the output stored from it.
#pragma once

#include "kernels/decode/storage.cuh"
#include "kernels/hw/sm80_mma.cuh"

namespace foveate::instance {

using Query = RegisterTile<Element, kShape.padded(kShape.head_size)>;
using Output = Accumulator<kShape.padded(kShape.value_size)>;

// Bytes 1 and 3. Each is put where its exponent and mantissa belong, and the product corrects the
// exponent's bias, for subnormal numbers too.
FOVEATE_INLINE u32 widen_odd(u32 four) {
  constexpr u32 kSigns = 0x80008000, kMagnitudes = 0x7f007f00;
  constexpr int kShift = kSame<Element, Half> ? 1 : 4;
  u32 pair = (four >> kShift & kMagnitudes >> kShift) | (four & kSigns);
  if constexpr (kSame<Element, Half>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x5c005c00), "r"(kSigns));  // 2^8
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x7b807b80), "r"(kSigns));  // 2^120
  }
  return pair;
}
FOVEATE_INLINE u32 widen_even(u32 four) { return widen_odd(four << 8); }

FOVEATE_INLINE void load_query_row(Query& query, int row, const Element* from) {
  const int lane = threadIdx.x % kQuad;
  FOVEATE_UNROLL for (int step = 0; step < Query::kSteps; ++step) {
    const int first = 16 * step;
    u32 &early = query.steps[step][row], &late = query.steps[step][2 + row];
    early = late = 0;
    if (first >= kShape.head_size) continue;
    if constexpr (kShape.e4m3_keys) {
      const uint2 four = reinterpret_cast<const uint2*>(from + first)[lane];
      early = __byte_perm(four.x, four.y, 0x5410), late = __byte_perm(four.x, four.y, 0x7632);
    } else {
      early = reinterpret_cast<const u32*>(from + first)[lane];
      if (first + 8 < kShape.head_size) late = reinterpret_cast<const u32*>(from + first + 8)[lane];
    }
  }
}

FOVEATE_INLINE Accumulator<kStrip> multiply_keys(const Query& query, const Storage& storage,
                                                 int stage, int strip) {
  const int lane = lane_index();
  const u32 address = storage.address(stage, lane % 8 + lane / 16 * 8, lane / 8 % 2) +
                      strip * kStrip * kShape.row_bytes();
  Accumulator<kStrip> scores;
  scores.clear();
  FOVEATE_UNROLL for (int chunk = 0; chunk < kKeyChunks; chunk += 2) {
    u32 keys[4];  // [8 keys][chunk]
    load_matrices(keys, chunk_after(address, chunk));
    if constexpr (kShape.e4m3_keys) {
      FOVEATE_UNROLL for (int i = 0; i < 4; ++i) {
        const u32 wide[] = {widen_even(keys[i]), widen_odd(keys[i])};
        mma<Element>(scores.values + i / 2 * 4, query.steps[chunk + i % 2], wide);
      }
    } else {
      mma<Element>(scores.values, query.steps[chunk / 2], keys);
      mma<Element>(scores.values + 4, query.steps[chunk / 2], keys + 2);
    }
  }
  return scores;
}

FOVEATE_INLINE void add_values(Output& out, const RegisterTile<Element, kStrip>& weights,
                               const Storage& storage, int stage, int strip) {
  const u32 address = storage.address(stage, lane_index() % kStrip, lane_index() / kStrip) +
                      strip * kStrip * kShape.row_bytes();
  FOVEATE_UNROLL for (int chunk = 0; chunk < kValueChunks; chunk += 2) {
    u32 values[4];  // [chunk][8 keys]
    load_matrices_transposed(values, chunk_after(address, kKeyChunks + chunk));
    FOVEATE_UNROLL for (int i = 0; i < 2; ++i) {
      const u32* both = values + 2 * i;
      if constexpr (kShape.e4m3_keys) {
        const u32 even[] = {widen_even(both[0]), widen_even(both[1])};
        const u32 odd[] = {widen_odd(both[0]), widen_odd(both[1])};
        mma<Element>(out.values + (chunk + i) * 8, weights.steps[0], even);
        mma<Element>(out.values + (chunk + i) * 8 + 4, weights.steps[0], odd);
      } else {
        mma<Element>(out.values + (chunk + i) * 4, weights.steps[0], both);
      }
    }
  }
}

template <class Stored>
FOVEATE_INLINE void store_output_row(Output& out, int row, float factor, Stored* to) {
  to += threadIdx.x % kQuad * (kShape.e4m3_keys ? 4 : 2);
  FOVEATE_UNROLL for (int pair = 0; pair < kShape.value_size / 8; ++pair) {
    const int column = kShape.e4m3_keys ? pair / 2 * 16 + pair % 2 * 2 : pair * 8;
    const int low = kShape.e4m3_keys ? pair / 2 * 4 + pair % 2 : 2 * pair;
    const int high = low + (kShape.e4m3_keys ? 2 : 1);
    store_pair(to + column, out.at(row, low) * factor, out.at(row, high) * factor);
  }
}

}  // namespace foveate::instance
