// Writes new keys and values to a paged cache. The generated source defines Element and Stored in
// namespace `instance`, and then includes this file.
#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/append.h"

namespace foveate::instance {

template <class T>
struct alignas(lesser<int>(AppendedRows::kChunk * sizeof(T), 16)) Chunk {
  T values[AppendedRows::kChunk];
};

FOVEATE_INLINE void write_chunk(const AppendParams& params, const AppendedRows& rows,
                                const CacheScale& scales, i64 token, i64 slot, u32 chunk) {
  const int head = chunk / rows.chunks(), first = chunk % rows.chunks() * rows.kChunk;
  const Element* from = params.source<Element>(rows, token, head);
  Stored* to = params.target<Stored>(rows, slot, head);
  const float scale = scales.of(head);
  if (rows.in_vectors) {
    const auto given = *reinterpret_cast<const Chunk<Element>*>(from + first);
    Chunk<Stored> stored;
    FOVEATE_UNROLL for (int i = 0; i < rows.kChunk; ++i) {
      stored.values[i] = to_cache<Stored>(given.values[i], scale);
    }
    *reinterpret_cast<Chunk<Stored>*>(to + first) = stored;
    return;
  }
  for (int column = first; column < min(first + rows.kChunk, rows.columns); ++column) {
    to[column * rows.to_strides[3]] = to_cache<Stored>(from[column * rows.from_strides[2]], scale);
  }
}

// One thread to each chunk.
extern "C" __global__ void __launch_bounds__(AppendParams::kThreads)
    foveate_append(const __grid_constant__ AppendParams params) {
  await_earlier_kernels();
  const i64 thread = i64{blockIdx.x} * blockDim.x + threadIdx.x;
  params.scales.check(thread, i64{gridDim.x} * blockDim.x, params.alarm);
  const i64 token = thread / params.chunks_per_token();
  if (token >= params.tokens) return;
  const u32 chunk = thread % params.chunks_per_token();
  const i64 slot = params.slot_of(token, chunk == 0);
  if (slot == params.kSkipped) return;
  const u32 key_chunks = params.scales.key_heads * params.keys.chunks();
  const bool of_keys = chunk < key_chunks;
  write_chunk(params, of_keys ? params.keys : params.values,
              of_keys ? params.scales.keys : params.scales.values, token, slot,
              of_keys ? chunk : chunk - key_chunks);
}

}  // namespace foveate::instance
