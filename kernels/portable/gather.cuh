// Selected attention, sparse MLA and the indexer's loss on `mma.sync` and `cp.async`. The generated
// source defines Element and kShape in namespace `instance`, and then includes this file.
#pragma once

#include "kernels/gather/helpers.cuh"
#include "kernels/gather/output.cuh"
#include "kernels/gather/row_sums.cuh"
#include "kernels/portable/gather_steps.cuh"

namespace foveate::instance {

using Steps = GatherSteps<Element, kShape>;
using Products = Steps::Products;

// Each of a strip's warps holds a slice of the output's columns.
FOVEATE_INLINE void attend(const auto& steps) {
  constexpr int kColumns = Steps::kValueColumns / Steps::kSlices;
  constexpr int kPadding = Steps::kValueColumns == kShape.value_columns ? 0 : kColumns;
  const GatherParams& params = steps.params;
  const Results& results = params.results;
  const int first_column = steps.slice() * kColumns;
  Accumulator<kColumns> out;
  out.clear();
  OnlineSoftmax softmax{};
  softmax.reset();
  steps.for_each([&](Steps::Slots slots, const auto& keys, Products& scores, Products&) {
    const float factor = params.scale <= 0 ? params.scale : 1;
    scores.for_each([&](float& score, int, int slot) {
      score = slots.has(slot) ? score * factor : -infinity();
    });
    if constexpr (kShape.is_dense()) {
      hide_later_keys(params, steps.task, slots.first, scores,
                      [&](int row) { return steps.head(row); });
    }
    RegisterTile<Element, Steps::kSlots> weights;
    softmax.update(scores, weights, results.score_factor * kLog2E, results.max_scores != nullptr,
                   [](int, int) { return false; });
    if (softmax.searched) out.scale_rows(softmax.rescale);
    add_times(&out, &weights, keys.values(), first_column);
  });

  TaskRow finished(steps.task, steps.head(row_to_finish()));
  finished.real &= first_column == 0;
  float factors[kThreadRows];
  finish_task(params, softmax, finished, steps.task.split, factors);
  out.scale_rows(factors);
  FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
    if (results.out.data == nullptr || !steps.is_real(row)) continue;
    const auto [number, split, splits] =
        RowShare::of(params.schedule, {steps.task, steps.head(row)}, steps.task.split);
    const i64 first =
        (splits > 1 ? number * splits + split : number) * kShape.value_columns + first_column;
    const int columns = kShape.value_columns - first_column;
    if (splits > 1) {
      out.store_row<true, kPadding>(row, results.split_out + first, columns);
    } else {
      out.store_row<true, kPadding>(row, static_cast<Element*>(results.out.data) + first, columns);
    }
  }
}

// A task is one strip, so its first warp has all that is to be summed.
FOVEATE_INLINE void sum_heads(const auto& steps) {
  constexpr bool kOfWeights = kShape.job == GatherJob::kSumWeights;
  const GatherParams& params = steps.params;
  float per_head[kThreadRows];
  FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
    per_head[row] =
        steps.is_real(row) ? params.per_row[steps.row_number(row)] : (kOfWeights ? infinity() : 0);
  }
  steps.for_each([&](Steps::Slots slots, const auto&, Products& products, Products&) {
    if (steps.warp != 0) return;
    products.for_each([&](float& value, int row, int) {
      value = kOfWeights ? approximate(op::Exp{}, fmaf(value, params.scale, -per_head[row]))
                         : per_head[row] * max_or_nan(value, params.index_floor);
    });
    FOVEATE_UNROLL for (int slot = 0; slot < Products::kSlots; ++slot) {
      float sum = products.at(0, slot) + products.at(1, slot);
      FOVEATE_UNROLL for (int lanes = kQuad; lanes < kWarpSize; lanes *= 2) {
        sum += __shfl_xor_sync(kAllLanes, sum, lanes);
      }
      if (row_in_warp(0) != slot || !slots.has(slot)) continue;
      float& to = params.per_slot[steps.slot_number(slots, slot)];
      to = (steps.task.first_head == 0 ? 0 : to) + sum / (kOfWeights ? params.schedule.heads() : 1);
    }
  });
}

FOVEATE_INLINE void sum_rows(const auto& steps) {
  GatherRowSums sums(steps.params.scale);
  steps.for_each([&](Steps::Slots slots, const auto&, Products& products, Products& d_weights) {
    if (steps.slice() == 0) sums.add(slots, products, d_weights);
  });
  if (steps.slice() == 0) sums.store(steps.params, steps.task, steps.first_head());
}

// The warps share out the patches of a step's share of the keys' gradients, or the values'.
template <bool kOfValues>
FOVEATE_INLINE void add_to_keys(const auto& steps, const int* keys) {
  constexpr int kStrips = Steps::kSlots / kWarpRows;
  constexpr int kColumns = kOfValues ? Steps::kValueColumns : kShape.padded_columns();
  const auto& storage = steps.storage;
  const int first = steps.warp % kStrips * kWarpRows;
  Scatter<Element, kShape, kOfValues> scatter(steps.params, steps.task, keys + first);
#pragma unroll 1
  for (int slab = steps.warp / kStrips; slab < kColumns / kSlabColumns;
       slab += Steps::kWarps / kStrips) {
    Accumulator<kSlabColumns> patch;
    patch.clear();
    const int column = slab * kSlabColumns;
    if constexpr (!kOfValues) {
      add_transposed_times<Steps::kHeads>(&patch, storage.pairs[0], first, storage.query, column);
    }
    if constexpr (Steps::kHasValues && kOfValues == kShape.own_values) {
      if (column < kShape.value_columns) {
        add_transposed_times<Steps::kHeads>(&patch, storage.pairs[1], first, storage.d_out, column);
      }
    }
    scatter.add(patch, slab);
  }
  scatter.end_step();
}

// Of attention, or of the indexer's scores.
FOVEATE_INLINE void differentiate(const auto& steps) {
  constexpr int kColumns = kShape.padded_columns() / Steps::kSlices;
  constexpr bool kMakesQuery = kShape.sums != KeySums::kFixed;
  const GatherParams& params = steps.params;
  const int first_column = steps.slice() * kColumns;
  RowTerms terms[kThreadRows] = {};
  float head_weights[kThreadRows] = {}, d_head_weights[kThreadRows] = {};
  FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
    if constexpr (Steps::kHasValues) {
      terms[row] = steps.is_real(row) ? params.row_terms[steps.row_number(row)] : RowTerms{};
      terms[row].lse = (terms[row].lse + terms[row].sunk) * kLog2E;
    } else if (steps.is_real(row)) {
      head_weights[row] = params.per_row[steps.row_number(row)];
    }
  }
  Accumulator<kColumns> d_query;
  d_query.clear();
  steps.for_each([&](Steps::Slots slots, const auto& keys, Products& products, Products& d) {
    products.for_each([&](float& value, int row, int slot) {
      if constexpr (Steps::kHasValues) {
        const float power = fmaf(value - terms[row].shift, params.scale * kLog2E, -terms[row].lse);
        value = slots.has(slot) ? approximate(op::Exp2{}, power) : 0;
        d.at(row, slot) = value * (d.at(row, slot) - terms[row].delta) * params.scale;
      } else {
        const float d_sum = slots.has(slot) ? params.d_per_slot[steps.slot_number(slots, slot)] : 0;
        d_head_weights[row] += d_sum * max_or_nan(value, params.index_floor);
        d.at(row, slot) = value <= params.index_floor ? 0 : d_sum * head_weights[row];
      }
    });
    if (steps.slice() == 0) steps.storage.pairs[0].write_warp_rows(steps.first_head(), d);
    if constexpr (Steps::kHasValues) {
      if (steps.slice() == 1) steps.storage.pairs[1].write_warp_rows(steps.first_head(), products);
    }
    RegisterTile<Element, Steps::kSlots> d_scores;
    d_scores.round_from(d);
    if constexpr (kMakesQuery) add_times(&d_query, &d_scores, keys.rows, first_column);
    __syncthreads();
    add_to_keys<false>(steps, keys.indices);
    if constexpr (kShape.own_values) add_to_keys<true>(steps, keys.indices);
  });

  FOVEATE_UNROLL for (int row = 0; kMakesQuery && row < kThreadRows; ++row) {
    const float d_weight = sum_lanes<kQuad>(d_head_weights[row]);
    if (!steps.is_real(row)) continue;
    const i64 number = steps.row_number(row);
    if (!Steps::kHasValues && first_column + threadIdx.x % kQuad == 0) {
      params.d_per_row[number] = d_weight;
    }
    d_query.store_row<true, kColumns>(
        row, static_cast<Element*>(params.d_query) + number * kShape.columns + first_column,
        kShape.columns - first_column);
  }
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.blocks_per_sm())
    foveate_gather(const __grid_constant__ GatherParams params) {
  extern __shared__ Steps::Storage shared[];
  await_earlier_kernels();
  const int warp = warp_index();
  for_each_task<kShape>(params, [&](const auto& task) {
    const Steps steps{params, shared[0], task, warp};
    if constexpr (kShape.job == GatherJob::kAttend) {
      attend(steps);
    } else if constexpr (kShape.job == GatherJob::kSumRows) {
      sum_rows(steps);
    } else if constexpr (kShape.sums_heads()) {
      sum_heads(steps);
    } else {
      differentiate(steps);
    }
  });
}

}  // namespace foveate::instance
