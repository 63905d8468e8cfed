// The small kernels before and after either backward kernel.
#pragma once

#include "kernels/backward/parts.cuh"
#include "kernels/backward/query_sums.cuh"

namespace foveate::instance {

// kLanesPerRow lanes to each row, padding included.
extern "C" __global__ void __launch_bounds__(kRowTermsThreads)
    foveate_row_terms(const __grid_constant__ RowTermsParams params) {
  await_earlier_kernels();
  const i64 thread = i64{blockIdx.x} * kRowTermsThreads + threadIdx.x,
            index = thread / kLanesPerRow;
  for (i64 at = 4 * thread; at < params.query_sums_count; at += 4 * kWarpSize * warps_in_grid()) {
    store_global(params.query_sums + at, {});
  }
  const i64 stream = index / params.terms.padded_queries,
            query = index - stream * params.terms.padded_queries;
  const int batch = static_cast<u32>(stream) / params.heads,
            head = static_cast<u32>(stream) % params.heads;
  const bool real = stream < params.streams && query < params.queries;
  float dot = 0;
  FOVEATE_UNROLL for (int first = 0; first < kShape.value_size; first += 8 * kLanesPerRow) {
    const int column = first + threadIdx.x % kLanesPerRow * 8;
    if (!real || column >= params.out.columns) continue;
    const Element* out = params.out.row<Element>(batch, head, query) + column;
    const Element* d_out = params.d_out.row<Element>(batch, head, query) + column;
    if (column + 8 <= params.out.columns) {
      dot += dot_of_eight(out, d_out);
    } else {
      for (int i = 0; column + i < params.out.columns; ++i) {
        dot += decode(out[i]) * decode(d_out[i]);
      }
    }
  }
  dot = sum_lanes<kLanesPerRow>(dot);
  if (threadIdx.x % kLanesPerRow != 0 || stream >= params.streams) return;
  const RowTerms terms = real ? params.inputs.terms(stream * params.queries + query, head, dot)
                              : RowTerms::without_weights();
  params.terms.lse[index] = terms.lse * params.lse_scale;
  params.terms.delta[index] = terms.delta;
}

extern "C" __global__ void __launch_bounds__(128)
    foveate_finish_query(const __grid_constant__ BackwardParams params) {
  await_earlier_kernels();
  if constexpr (kShape.pass == Pass::kAll) QuerySums<kShape>::finish<Element>(params);
}

extern "C" __global__ void __launch_bounds__(kMergeThreads)
    foveate_merge(const __grid_constant__ BackwardParams params) {
  await_earlier_kernels();
  Parts<Element, kShape>::merge(params);
}

}  // namespace foveate::instance
