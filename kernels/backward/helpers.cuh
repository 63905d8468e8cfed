// The small kernels before and after either backward kernel.
#pragma once

#include "kernels/backward/parts.cuh"
#include "kernels/backward/query_sums.cuh"
#include "kernels/tile/row_sums.cuh"

namespace foveate::instance {

// kLanesPerRow lanes to each row. A block's rows vote together, and a stream's last block also
// writes its padding.
FOVEATE_INLINE void write_row_terms(const RowTermsParams& params) {
  const i64 thread = i64{blockIdx.x} * kRowTermsThreads + threadIdx.x;
  for (i64 at = 4 * thread; at < params.query_sums_count; at += 4 * kWarpSize * warps_in_grid()) {
    store_global(params.query_sums + at, {});
  }
  const u32 groups = params.terms.voting_groups(), stream = blockIdx.x / groups,
            group = blockIdx.x % groups;
  const int batch = stream / params.heads, head = stream % params.heads;
  const i64 query = i64{group} * kVotingRows + threadIdx.x / kLanesPerRow,
            row = i64{stream} * params.queries + query,
            index = stream * params.terms.padded_queries + query;
  if (group == groups - 1 && threadIdx.x < kPaddingRows) {
    const i64 padding =
        (stream + i64{1}) * params.terms.padded_queries - kPaddingRows + threadIdx.x;
    params.terms.set(padding, {}, kShape.plain_score);
    params.terms.votes[padding / kVotingRows] = 0;
  }
  const bool real = query < params.queries, leads = threadIdx.x % kLanesPerRow == 0;
  const bool far = real && is_far(params.inputs.lse[row]);
  const OutputSums output = sum_output<kLanesPerRow, kShape.value_size>(
      params.out.row<Element>(batch, head, query), params.d_out.row<Element>(batch, head, query),
      params.out.row<Element>(batch, head, neighbour_of(query, params.queries)),
      real ? params.out.columns : 0);
  if (leads) {
    const PartialKeys& given = params.partial_keys;
    RowTerms terms;
    if (real && given.has_sums() && given.sums[row].weights != 0) {
      terms = params.inputs.terms(row, head, given.sums[row], params.score_factor);
    } else if (real) {
      terms = params.inputs.terms(row, head, output.dot);
    }
    params.terms.set(index, terms, kShape.plain_score);
  }
  const int alike = __syncthreads_count(leads && output.is_like_neighbour(sizeof(Element)));
  const bool some_far = __syncthreads_or(far) != 0;
  if (threadIdx.x != 0) return;
  const bool doubtful =
      some_far || are_mostly_alike(alike, lesser<i64>(params.queries - query, kVotingRows));
  params.terms.votes[index / kVotingRows] = doubtful;
  if (doubtful) atomicOr(params.terms.doubts, kSomeDoubtful | (some_far ? kSomeFar : 0));
}

extern "C" __global__ void __launch_bounds__(kRowTermsThreads)
    foveate_row_terms(const __grid_constant__ RowTermsParams params) {
  await_earlier_kernels();
  if constexpr (kShape.sums_rows()) write_row_terms(params);
}

extern "C" __global__ void __launch_bounds__(128)
    foveate_finish_query(const __grid_constant__ BackwardParams params) {
  await_earlier_kernels();
  if constexpr (kShape.sums_queries()) QuerySums<Element, kShape>::finish(params);
}

extern "C" __global__ void __launch_bounds__(kMergeThreads)
    foveate_merge(const __grid_constant__ BackwardParams params) {
  await_earlier_kernels();
  if constexpr (kShape.makes_rows()) Parts<Element, kShape>::merge(params);
}

}  // namespace foveate::instance
