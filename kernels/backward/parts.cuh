// The gradients of a split tile: each piece leaves its part in fp32, and a second launch adds them
// up in the order of the pieces. Neither needs shared memory, so any configuration can split.
#pragma once

#include "kernels/backward/places.cuh"

namespace foveate {

template <class Element, BackwardShape kShape>
struct Parts {
  static constexpr int kColumns = kShape.gradient_columns(),
                       kEntries = kShape.tile_rows() * kColumns;

  FOVEATE_INLINE static float* row(const BackwardParams& params, int part, int row) {
    return params.parts + i64{part} * kEntries + row * kColumns;
  }

  // One block to each part. Those of a tile share its entries out.
  FOVEATE_INLINE static void merge(const BackwardParams& params) {
    const Schedule& schedule = params.walk.schedule;
    const auto [batch, first_head, piece, part] = params.walk.owner_of(blockIdx.x);
    const int head = first_head / schedule.member_heads;
    if (piece.splits < 2) return;
    const auto* first = reinterpret_cast<const float4*>(row(params, part - piece.split, 0));
    for (int at = piece.split * kMergeThreads + threadIdx.x; at < kEntries / 4;
         at += piece.splits * kMergeThreads) {
      float sums[4] = {};
#pragma unroll 8
      for (int split = 0; split < piece.splits; ++split) {
        const float4 four = first[split * (kEntries / 4) + at];
        sums[0] += four.x, sums[1] += four.y, sums[2] += four.z, sums[3] += four.w;
      }
      const u32 index =
          kShape.order().query_of(piece.tile * kShape.tile_rows() + 4 * at / kColumns);
      if (index >= schedule.queries) return;
      const bool of_value = 4 * at % kColumns >= kShape.d_value_column();
      const int column = 4 * at % kColumns - (of_value ? kShape.d_value_column() : 0);
      const StridedRows& to = of_value ? params.d_value : d_products_of<kShape>(params);
      FOVEATE_UNROLL for (int i = 0; i < 4; ++i) {
        if (column + i >= to.columns) break;
        to.row<Element>(batch, head, index)[column + i] = encode<Element>(sums[i]);
      }
    }
  }
};

}  // namespace foveate
