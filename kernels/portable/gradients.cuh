// The backward kernel's results, as each warp sums its patches of them.
#pragma once

#include "kernels/backward/query_sums.cuh"
#include "kernels/portable/backward_tiles.cuh"

namespace foveate::instance {

// Of a step's share of the query's gradient. The squarer it is, the less it loads.
class QueryPatch {
  static constexpr int kArea = kColumns * round_up(kShape.head_size, kSlabColumns) / kWarps;
  static constexpr int kOwnStrips =
      sizeof(Element) == 2 && kColumns >= 32 && kArea >= 32 * 32 ? 2 : 1;
  static constexpr int kHeight = kOwnStrips * kWarpRows, kDown = kColumns / kHeight;
  static constexpr int kWidth = kArea >= kHeight * kSlabColumns ? kSlabColumns : kSlabColumns / 2;
  using Sums = QuerySums<Element, kShape>;

 public:
  static constexpr int kCount = kDown * ceil_div(kShape.head_size, kWidth);
  static constexpr bool kWhole = kShape.head_size % kWidth == 0;

  FOVEATE_INLINE QueryPatch(const BackwardParams& params, const auto& storage, const Task& task,
                            const TileColumns& columns, u32 index)
      : column_(index / kDown * kWidth) {
    const u32 row = index % kDown * kHeight;
    add_transposed_times<kRows, kOwnStrips>(strips_, storage.d_scores, row, storage.row_products,
                                            column_);
    FOVEATE_UNROLL for (int i = 0; i < kOwnStrips; ++i) {
      const u32 query = columns.key_in(row + i * kWarpRows), end = params.walk.schedule.keys;
      to_[i] = Sums::lanes_part(params.query_sums,
                                Sums::strip_at(params, task, min(query, end - 1)), column_);
      real_[i] = query < end;
    }
  }

  FOVEATE_INLINE void send() const {
    FOVEATE_UNROLL for (int i = 0; i < kOwnStrips; ++i) {
      if (!real_[i]) continue;
      FOVEATE_UNROLL for (int value = 0; value < kWidth / 2; ++value) {
        if (kWhole || column_ + value / 8 * 16 < kShape.head_size) {
          add_to(to_[i] + value * kWarpSize, strips_[i].values[value]);
        }
      }
    }
  }

  // One of so many pieces. To spare a branch, strips past the end add zeros to the last one.
  FOVEATE_INLINE void send_piece(int piece, int pieces) const {
    constexpr int kValues = kWidth / 2;
    __syncwarp();  // Keeps the compiler from bringing all pieces forward.
    FOVEATE_UNROLL for (int at = 0; at < kOwnStrips * kValues; ++at) {
      if (at * pieces / (kOwnStrips * kValues) != piece) continue;
      const int i = at / kValues, value = at % kValues;
      add_to(to_[i] + value * kWarpSize, real_[i] ? strips_[i].values[value] : 0);
    }
  }

 private:
  Accumulator<kWidth> strips_[kOwnStrips] = {};
  float* to_[kOwnStrips];
  bool real_[kOwnStrips];
  u32 column_;
};

FOVEATE_INLINE void add_to_query(const BackwardParams& params, const auto& storage,
                                 const Task& task, const TileColumns& columns, u32 warp) {
#pragma unroll 1
  for (u32 first = 0; first < QueryPatch::kCount; first += kWarps) {
    if (QueryPatch::kCount % kWarps != 0 && first + warp >= QueryPatch::kCount) break;
    QueryPatch(params, storage, task, columns, first + warp).send();
  }
}

// Of the gradients of the task's rows.
class RowPatches {
  // A pair's factors come from shared memory, so its patches can be taller than its scores.
  static constexpr bool kFolds = kShape.paired && kStrips == 1 && sizeof(Element) == 2 &&
                                 kShape.head_size % 64 == 0 && kShape.value_size % 64 == 0;
  static constexpr int kOwnStrips = kFolds ? 2 : kStrips, kDown = kRows / kWarpRows / kOwnStrips;
  static constexpr int kAcross = kWarps / kDown;
  static constexpr int kProductColumns = kShape.head_size / kAcross,
                       kValueColumns = kShape.value_size / kAcross;
  static constexpr bool kMakesProducts = kShape.d_value_column() > 0;

 public:
  static constexpr int kSteps = 2 * kColumns / 16;

  FOVEATE_INLINE explicit RowPatches(u32 warp)
      : first_row_(warp % kDown * kOwnStrips * kWarpRows),
        slice_(kAcross == 1 ? 0 : warp / kDown) {}

  // For one part, from the warp's own registers.
  FOVEATE_INLINE void add(const auto* weights, const auto* d_scores, const auto& values,
                          const auto& products) {
    if constexpr (kShape.makes_d_value()) {
      add_times<kOwnStrips>(values_, weights, values, slice_ * kValueColumns);
    }
    if constexpr (kMakesProducts) {
      add_times<kOwnStrips>(products_, d_scores, products, slice_ * kProductColumns);
    }
  }

  // For all parts, from shared memory. `after(step)` follows each of kSteps.
  FOVEATE_INLINE void add(const auto& storage, const ColumnTiles& tiles, auto after) {
    add_times<kOwnStrips>(values_, storage.weights, first_row_, tiles.values,
                          slice_ * kValueColumns, after);
    add_times<kOwnStrips>(products_, storage.d_scores, first_row_, tiles.products,
                          slice_ * kProductColumns, [&](int step) { after(kSteps / 2 + step); });
  }

  FOVEATE_INLINE void store(auto rows, const Task& task) {
    const auto unstaged = [](Coordinates) {};
    FOVEATE_UNROLL for (int i = 0; i < kOwnStrips; ++i) {
      rows.first_row = first_row_ + i * kWarpRows;
      if constexpr (kMakesProducts) {
        rows.template store<false>(task, products_[i], slice_ * kProductColumns, unstaged);
      }
      if constexpr (kShape.makes_d_value()) {
        rows.template store<true>(task, values_[i], slice_ * kValueColumns, unstaged);
      }
    }
  }

 private:
  int first_row_, slice_;
  Accumulator<kMakesProducts ? kProductColumns : 16> products_[kOwnStrips] = {};
  Accumulator<kShape.makes_d_value() ? kValueColumns : 16> values_[kOwnStrips] = {};
};

}  // namespace foveate::instance
