// The portable path's tiles. A whole block loads one, from rows that `row_at(row)` finds.
#pragma once

#include "kernels/params/rows.h"
#include "kernels/params/walk.h"
#include "kernels/portable/matmul.cuh"

namespace foveate {

// It starts at a multiple of 16 bytes. If not `real`, it counts as zeros and is never read.
struct SourceRow {
  const void* data;
  bool real;
};

// One head's rows. Those from `end` on count as zeros.
template <class Element>
struct HeadRows {
  const StridedRows& tensor;
  int batch, head;
  u32 end;

  FOVEATE_INLINE const Element* row(u32 index) const {
    return tensor.row<Element>(batch, head, 0) + index * tensor.strides[2];
  }
};

// For a tile of floats with `pair(row, column)` and `at(row, column)`.
template <bool kTransposed>
FOVEATE_INLINE Square<float> square_of_floats(const auto& tile, int first_row, int first_column) {
  Square<float> square;
  FOVEATE_UNROLL for (int i = 0; i < 8; i += 2) {
    const int down = row_in_warp(i / 2 % 2), across = column_in_tile(i / 4 * 2);
    const float2 two = kTransposed ? float2{tile.at(first_row + across, first_column + down),
                                            tile.at(first_row + across + 1, first_column + down)}
                                   : tile.pair(first_row + down, first_column + across);
    square.set(i, two.x), square.set(i + 1, two.y);
  }
  return square;
}

// In shared memory. Each row is 16 bytes longer than its columns, which spreads it over the banks.
template <class Element, int kRows, int kColumns>
struct alignas(16) PaddedTile {
  static constexpr int kChunk = 16 / sizeof(Element), kWidth = kColumns;
  static constexpr int kStepsUnrolled = kSame<Element, float> ? 1 : kColumns <= 256 ? 16 : 8;

  Element rows[kRows][kColumns + kChunk];

  // The sources have this many `columns`, which end at a multiple of 16 bytes and are at most 64
  // short. It returns before the copies have arrived.
  template <int kThreads, class RowAt>
  FOVEATE_INLINE void load(int columns, RowAt row_at) {
    for_each_chunk<kThreads>(row_at, [&](SourceRow source, int row, int first, int column) {
      const bool past_end = first + 8 * kChunk > kColumns - 64 && column >= columns;
      start_copy(shared_address(&rows[row][column]),
                 static_cast<const Element*>(source.data) + column, !source.real || past_end);
    });
  }

  // The same for runs of consecutive rows, whose addresses then take one addition each.
  template <int kThreads, class Runs>
  FOVEATE_INLINE void load(const HeadRows<Element>& from, const Runs& runs) {
    constexpr int kRowsAtOnce = kThreads / 8, kColumnsAtOnce = 8 * kChunk;
    constexpr int kRunRows = kRows / Runs::kRuns;
    const u32 own_row = threadIdx.x / 8, own_column = threadIdx.x % 8 * kChunk;
    const Element* source;
    int rows_left;
    FOVEATE_UNROLL for (int row = 0; row < kRows; row += kRowsAtOnce) {
      if (row + kRowsAtOnce > kRows && row + own_row >= kRows) break;
      if (row % kRunRows == 0 || (Runs::kRuns > 1 && kRunRows % kRowsAtOnce != 0)) {
        const u32 index = Runs::kRuns == 1 ? runs.starts[0] + own_row : runs.key_in(row + own_row);
        source = as_base(from.row(index) + own_column), rows_left = from.end - index;
      } else {
        source = as_base(source + kRowsAtOnce * from.tensor.strides[2]), rows_left -= kRowsAtOnce;
      }
      FOVEATE_UNROLL for (int column = 0; column < kColumns; column += kColumnsAtOnce) {
        if (column + kColumnsAtOnce > kColumns && column + own_column >= kColumns) break;
        const bool past_end =
            column + kColumnsAtOnce > kColumns - 64 && column + own_column >= from.tensor.columns;
        start_copy(shared_address(&rows[own_row][own_column]) + row * sizeof rows[0] +
                       column * sizeof(Element),
                   source + column, rows_left <= 0 || past_end);
      }
    }
  }

  // Through registers: `convert(row's data, column)` yields 16 bytes.
  template <int kThreads, class RowAt, class Convert>
  FOVEATE_INLINE void load_converted(RowAt row_at, Convert convert) {
    for_each_chunk<kThreads>(row_at, [&](SourceRow source, int row, int, int column) {
      *reinterpret_cast<uint4*>(&rows[row][column]) =
          source.real ? convert(static_cast<const u8*>(source.data), column) : uint4{};
    });
  }

  template <int kSome>
  FOVEATE_INLINE void write_warp_rows(int first_row, Accumulator<kSome>& from, int column = 0) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      from.template store_row<true, 0>(row, rows[first_row + row_in_warp(row)] + column, kSome);
    }
  }

  template <int kSome>
  FOVEATE_INLINE const auto& rows_from(int first) const {
    return *reinterpret_cast<const PaddedTile<Element, kSome, kColumns>*>(rows[first]);
  }

  // As a matmul's left or right operand.
  template <bool kRight, bool kTransposed>
  FOVEATE_INLINE Square<Element> square(int row, int column) const {
    if constexpr (kSame<Element, float>) {
      return square_of_floats<kTransposed>(*this, row, column);
    } else {
      const int lane = lane_index(), first = lane / 8 % 2 * 8, second = lane / 16 * 8;
      constexpr bool kSwaps = kRight != kTransposed;
      const u32 address =
          shared_address(&rows[lane % 8 + (kSwaps ? second : first)][kSwaps ? first : second]) +
          row * sizeof rows[0] + column * sizeof(Element);
      Square<Element> square;
      kTransposed ? load_matrices_transposed(square.pairs, address)
                  : load_matrices(square.pairs, address);
      return square;
    }
  }
  // With each 8 columns in another order, which must be that of the other operand too.
  FOVEATE_INLINE Square<float> shuffled_square(int row, int column) const
    requires kSame<Element, float>
  {
    const int lane = lane_index();
    Square<float> square;
    FOVEATE_UNROLL for (int half = 0; half < 2; ++half) {
      u32 four[4];
      load_matrices(four, shared_address(&rows[lane % 8 + lane / 16 * 8][lane / 8 % 2 * 4]) +
                              row * sizeof rows[0] + (column + 8 * half) * sizeof(float));
      FOVEATE_UNROLL for (int i = 0; i < 4; ++i) square.set(4 * half + i, bit_cast<float>(four[i]));
    }
    return square;
  }
  FOVEATE_INLINE float at(int row, int column) const { return decode(rows[row][column]); }
  FOVEATE_INLINE float2 pair(int row, int column) const {
    return *reinterpret_cast<const float2*>(&rows[row][column]);
  }

 private:
  // Eight lanes to a row. Whole warps call `row_at`.
  template <int kThreads, class RowAt, class Visit>
  FOVEATE_INLINE void for_each_chunk(RowAt row_at, Visit visit) {
    constexpr int kRowsAtOnce = kThreads / 8, kColumnsAtOnce = 8 * kChunk;
    FOVEATE_UNROLL for (int first_row = 0; first_row < kRows; first_row += kRowsAtOnce) {
      const int row = first_row + threadIdx.x / 8;
      if (first_row + kRowsAtOnce > kRows && row >= kRows) break;
      const SourceRow source = row_at(row);
      FOVEATE_UNROLL for (int first = 0; first < kColumns; first += kColumnsAtOnce) {
        const int column = first + threadIdx.x % 8 * kChunk;
        if (first + kColumnsAtOnce <= kColumns || column < kColumns) {
          visit(source, row, first, column);
        }
      }
    }
  }
};

// Floats that are read where they lie, through the L1 cache. The widest fit no shared memory.
template <int kRows, int kColumns>
struct alignas(16) InPlaceTile {
  static constexpr int kWidth = kColumns, kStepsUnrolled = 1;

  const float* rows[kRows];
  int real_columns;

  template <int kThreads, class RowAt>
  FOVEATE_INLINE void load(int columns, RowAt row_at) {
    for (int row = threadIdx.x; row < kRows; row += kThreads) {
      const SourceRow source = row_at(row);
      rows[row] = source.real ? static_cast<const float*>(source.data) : nullptr;
    }
    if (threadIdx.x == 0) real_columns = columns;
  }
  template <int kThreads>
  FOVEATE_INLINE void load(const HeadRows<float>& from, const auto& runs) {
    load<kThreads>(from.tensor.columns, [&](int row) -> SourceRow {
      const u32 index = runs.key_in(row);
      return {from.row(index), index < from.end};
    });
  }

  template <bool kRight, bool kTransposed>
  FOVEATE_INLINE Square<float> square(int row, int column) const {
    return square_of_floats<kTransposed>(*this, row, column);
  }
  FOVEATE_INLINE float at(int row, int column) const {
    return has(row, column) ? rows[row][column] : 0;
  }
  FOVEATE_INLINE float2 pair(int row, int column) const {
    return has(row, column) ? *reinterpret_cast<const float2*>(rows[row] + column) : float2{};
  }

 private:
  FOVEATE_INLINE bool has(int row, int column) const {
    return rows[row] != nullptr && column < real_columns;
  }
};

// What a task keeps while other tiles stream past.
template <class Element, int kRows, int kColumns, bool kInPlace = kSame<Element, float>>
using ResidentTile =
    Choose<kInPlace, InPlaceTile<kRows, kColumns>, PaddedTile<Element, kRows, kColumns>>;

struct alignas(16) UnusedTile {};

// After this, all can read what any thread has loaded, and none still reads what it read before.
FOVEATE_INLINE void await_tiles() { await_copies(), __syncthreads(); }

// Through fp32, so that any scale gives the correctly rounded product.
template <class Element>
FOVEATE_INLINE uint4 expand_eight(const u8* e4m3, float scale) {
  const u64 bytes = *reinterpret_cast<const u64*>(e4m3);
  const auto at = [&](int i) {
    return decode(Float8E4M3{static_cast<u8>(bytes >> 8 * i)}) * scale;
  };
  const auto pair = [&](int i) { return pack_pair<Element>(at(i), at(i + 1)); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

}  // namespace foveate
