// The small kernels before and after either backward kernel.
#pragma once

#include "kernels/backward/parts.cuh"
#include "kernels/backward/query_sums.cuh"
#include "kernels/selected/round_sums.cuh"
#include "kernels/tile/row_sums.cuh"

namespace foveate::instance {

// A bundle's last head also writes its padding.
FOVEATE_INLINE void set_terms(const RowTermsParams& params, u32 stream, i64 query, RowTerms terms) {
  const u32 rows = greater(kShape.bundle_rows, 1),
            heads = kShape.selects() ? params.bundle_heads : 1;
  const i64 first = stream / heads * params.terms.padded_rows + query * rows;
  params.terms.set(first + stream % heads, terms, kShape.plain_score);
  for (u32 row = heads; row < rows && stream % heads == heads - 1; ++row) {
    params.terms.set(first + row, {}, kShape.plain_score);
  }
}

// Two lanes compare two keys that lie far apart. The whole warp calls this.
FOVEATE_INLINE bool keys_share_much(const RowTermsParams& params, u32 batch, u32 head, i64 query) {
  const auto key = [&](i64 number) {
    return params.keys.row<Element>(batch, head / params.heads_per_key_head,
                                    number % params.key_count);
  };
  const i64 first = query * params.key_count / params.queries;
  OutputSums sums[1];
  sum_outputs<2, kShape.head_size>({key(first), key(first + params.key_count / 2)}, {key(first)},
                                   params.keys.columns, sums);
  return sums[0].share_much();
}

// One warp to each group of rows that vote together, and one lane to each row. A stream's last warp
// also writes its padding.
FOVEATE_INLINE void write_row_terms(const RowTermsParams& params) {
  static_assert(kVotingRows == kWarpSize);
  const i64 thread = warp_in_grid() * kWarpSize + lane_index();
  for (i64 at = 4 * thread; at < params.query_sums_count; at += 4 * kWarpSize * warps_in_grid()) {
    store_global(params.query_sums + at, {});
  }
  const u32 groups = params.terms.voting_groups(), heads = params.heads;
  const u32 batch = static_cast<u32>(warp_in_grid()) / (groups * heads),
            within = static_cast<u32>(warp_in_grid()) % (groups * heads);
  if (batch >= params.batches) return;
  // Warps that run together read what lies together.
  const bool by_token = params.out.strides[1] < params.out.strides[2];
  const u32 head = by_token ? within % heads : within / groups,
            group = by_token ? within / heads : within % groups;
  const i64 stream = i64{batch} * heads + head, query = i64{group} * kVotingRows + lane_index(),
            row = stream * params.queries + query,
            index = stream * params.terms.padded_queries + query;
  for (int past = kVotingRows; group == groups - 1 && past <= kPaddingRows; past += kVotingRows) {
    set_terms(params, stream, query + past, {});
    params.terms.votes[(index + past) / kVotingRows] = 0;
  }
  const bool real = query < params.queries;
  const bool far = real && is_far(params.inputs.lse[row]);

  // Two lanes share two rows, which are each other's neighbours.
  const i64 even = query & ~1, odd = neighbour_of(even, params.queries);
  OutputSums pair[2];
  sum_outputs<2, kShape.value_size>(
      {params.out.row<Element>(batch, head, even), params.out.row<Element>(batch, head, odd)},
      {params.d_out.row<Element>(batch, head, even), params.d_out.row<Element>(batch, head, odd)},
      even < params.queries ? params.out.columns : 0, pair);
  const OutputSums output = query == even ? OutputSums{pair[0]} : OutputSums{pair[1]};

  const PartialKeys& given = params.partial_keys;
  RowTerms terms;
  if (real && given.has_sums() && given.sums[row].weights != 0) {
    terms = params.inputs.terms(row, head, given.sums[row], params.score_factor);
  } else if (real) {
    terms = params.inputs.terms(row, head, output.dot);
  }
  set_terms(params, stream, query, terms);
  bool is_alike = output.is_like_neighbour(sizeof(Element));
  if constexpr (kShape.doubts_keys) is_alike |= keys_share_much(params, batch, head, even);
  const int alike = __popc(__ballot_sync(kAllLanes, real && is_alike));
  const int voters = __popc(__ballot_sync(kAllLanes, real && output.size > 0));
  const bool some_far = __any_sync(kAllLanes, far);
  if (lane_index() != 0) return;
  const bool doubtful = some_far || are_mostly_alike(alike, voters);
  params.terms.votes[index / kVotingRows] = doubtful;
  if (doubtful) atomicOr(params.terms.doubts, kSomeDoubtful | (some_far ? kSomeFar : 0));
}

extern "C" __global__ void __launch_bounds__(kHelperWarps* kWarpSize)
    foveate_row_terms(const __grid_constant__ RowTermsParams params) {
  await_earlier_kernels();
  if constexpr (kShape.sums_rows()) write_row_terms(params);
}

extern "C" __global__ void __launch_bounds__(kHelperWarps* kWarpSize)
    foveate_finish_query(const __grid_constant__ BackwardParams params) {
  await_earlier_kernels();
  using Sums = Choose<kShape.selects(), BundleSums<Element, kShape>, QuerySums<Element, kShape>>;
  if constexpr (kShape.sums_queries()) Sums::finish(params);
}

extern "C" __global__ void __launch_bounds__(kMergeThreads)
    foveate_merge(const __grid_constant__ BackwardParams params) {
  await_earlier_kernels();
  if constexpr (kShape.selects()) {
    if constexpr (kShape.by_key()) ChosenKeySums<Element, kShape>::finish(params);
  } else if constexpr (kShape.makes_rows()) {
    Parts<Element, kShape>::merge(params);
  }
}

}  // namespace foveate::instance
