// A 16-bit matrix in shared memory: slabs of 64 columns, in TMA's 128-byte swizzle.
#pragma once

#include "kernels/hw/sm90_copy.cuh"
#include "kernels/hw/sm90_wgmma.cuh"
#include "kernels/params/walk.h"
#include "kernels/tile/columns.cuh"

namespace foveate {

template <class Element, int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static_assert(kRows % 16 == 0 && kColumns % 16 == 0);
  static constexpr int kSlabs = ceil_div(kColumns, kSlabColumns);
  static constexpr int kRowBytes = kSlabColumns * sizeof(Element);
  static constexpr int kSlabBytes = kRows * kRowBytes;

  Element slabs[kSlabs][kRows][kSlabColumns];

  // All threads call this.
  FOVEATE_INLINE void clear() {
    for (u32 i = threadIdx.x; i < sizeof slabs / sizeof(int4); i += blockDim.x) {
      reinterpret_cast<int4*>(slabs)[i] = {};
    }
  }

  // Fills `rows` rows, which must be the size of the map's box, and arrives on `done`.
  FOVEATE_INLINE void load(const TensorMap& map, Coordinates at, Barrier& done, int rows = kRows) {
    done.arrive_expecting(kSlabs * rows * kRowBytes);
    start_copies(map, at, done);
  }

  // Ahead of another tile's `load`, so that one barrier serves both.
  FOVEATE_INLINE void join_load(const TensorMap& map, Coordinates at, Barrier& done,
                                int rows = kRows) {
    done.expect(kSlabs * rows * kRowBytes);
    start_copies(map, at, done);
  }

  // The same two, for a step's runs. The map's box is one run, and `at.row` is unused.
  template <int kRunRows>
  FOVEATE_INLINE void join_load(const TensorMap& map, Coordinates at, Barrier& done,
                                const Columns<kRows, kRunRows>& rows) {
    done.expect(sizeof slabs);
    start_copies(map, at, done, rows);
  }
  template <int kRunRows>
  FOVEATE_INLINE void load(const TensorMap& map, Coordinates at, Barrier& done,
                           const Columns<kRows, kRunRows>& rows) {
    done.arrive_expecting(sizeof slabs);
    start_copies(map, at, done, rows);
  }

  // Every block of the cluster calls this, each with another `share`.
  template <int kCluster>
  FOVEATE_INLINE void load_together(const TensorMap& map, Coordinates at, Barrier& done,
                                    u32 share) {
    done.arrive_expecting(sizeof slabs);
    for (u32 slab = share % kCluster; slab < kSlabs; slab += kCluster) {
      tma_multicast<kCluster>(slabs[slab], &map, slab * kSlabColumns, at, done);
    }
  }

  // One box, for a caller that counts the bytes itself.
  FOVEATE_INLINE void start_copies(const TensorMap& map, Coordinates at, Barrier& done,
                                   int first_row = 0, int first_column = 0) {
    FOVEATE_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      tma_load(slabs[slab][first_row], &map, first_column + slab * kSlabColumns, at, done);
    }
  }

  FOVEATE_INLINE static void prefetch(const TensorMap& map, Coordinates at) {
    FOVEATE_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      tma_prefetch(&map, slab * kSlabColumns, at);
    }
  }
  FOVEATE_INLINE static void prefetch(const TensorMap& map, Coordinates at, const auto& rows) {
    FOVEATE_UNROLL for (const int start : rows.starts) prefetch(map, {start, at.head, at.batch});
  }

  // Their last kWidth columns.
  template <int kWidth>
  FOVEATE_INLINE void read_warp_rows(int first_row, RegisterTile<Element, kWidth>& to) const {
    FOVEATE_UNROLL for (int step = 0; step < kWidth / 16; ++step) {
      read_step(first_row, (kColumns - kWidth) / 16 + step, to.steps[step]);
    }
  }
  FOVEATE_INLINE void read_step(int first_row, int step, u32 (&to)[4]) const {
    load_matrices(to, lane_address(first_row, step));
  }
  // The same, of the transposed tile.
  FOVEATE_INLINE void read_turned(int first_row, int step, u32 (&to)[4]) const {
    load_matrices_transposed(to, turned_address(first_row, step));
  }

  FOVEATE_INLINE void write_warp_rows(int first_row, const RegisterTile<Element, kColumns>& from) {
    FOVEATE_UNROLL for (int step = 0; step < kColumns / 16; ++step) {
      store_matrices(lane_address(first_row, step), from.steps[step]);
    }
  }

  // What `read_turned` reads.
  FOVEATE_INLINE void write_turned(int first_row, int step, const u32 (&from)[4]) {
    store_matrices_transposed(turned_address(first_row, step), from);
  }

  // Rounds a warp's rows into this tile and sends them on. It needs no other warp.
  template <int kWidth>
  FOVEATE_INLINE void store_warp_rows(int first_row, const Accumulator<kWidth>& from,
                                      const TensorMap& map, Coordinates at) {
    static_assert(kWidth <= kColumns);
    if (lane_index() == 0) await_tma_stores();
    __syncwarp();
    FOVEATE_UNROLL for (int step = 0; step < kWidth / 16; ++step) {
      u32 packed[4];
      from.template pack<Element>(step, packed);
      store_matrices(lane_address(first_row, step), packed);
    }
    fence_async_proxy();
    __syncwarp();
    if (lane_index() != 0) return;
    FOVEATE_UNROLL for (int slab = 0; slab < ceil_div(kWidth, kSlabColumns); ++slab) {
      tma_store(slabs[slab][first_row], &map, slab * kSlabColumns, at);
    }
    commit_tma_stores();
  }

  // Of the 16 bytes that start at column 8 `chunk`.
  FOVEATE_INLINE static u32 chunk_offset(int row, int chunk) {
    return chunk / 8 * kSlabBytes + row * kRowBytes + ((chunk ^ row) & 7) * 16;
  }
  FOVEATE_INLINE u32 chunk_address(int row, int chunk) const {
    return shared_address(slabs) + chunk_offset(row, chunk);
  }

  // As a matmul operand that is summed over its columns.
  struct ByColumns {
    MatrixDescriptor first;
    FOVEATE_INLINE MatrixDescriptor step(int index) const {
      return first.advanced(index / 4 * kSlabBytes + index % 4 * 32);
    }
  };
  FOVEATE_INLINE ByColumns by_columns(int first_row = 0) const {
    return {MatrixDescriptor::at(shared_address(slabs) + first_row * kRowBytes, 16)};
  }

  // As a matmul operand that is summed over its rows.
  struct ByRows {
    MatrixDescriptor first;
    FOVEATE_INLINE MatrixDescriptor step(int index) const {
      return first.advanced(index * 16 * kRowBytes);
    }
  };
  FOVEATE_INLINE ByRows by_rows(int first_slab = 0) const {
    return {MatrixDescriptor::at(shared_address(slabs) + first_slab * kSlabBytes, kSlabBytes)};
  }

 private:
  template <int kRunRows>
  FOVEATE_INLINE void start_copies(const TensorMap& map, Coordinates at, Barrier& done,
                                   const Columns<kRows, kRunRows>& rows) {
    FOVEATE_UNROLL for (int run = 0; run < kRows / kRunRows; ++run) {
      start_copies(map, {rows.starts[run], at.head, at.batch}, done, run * kRunRows);
    }
  }

  FOVEATE_INLINE u32 turned_address(int first_row, int step) const {
    const int lane = lane_index();
    return chunk_address(lane / 16 * 8 + lane % 8, first_row / 8 + lane / 8 % 2) +
           step * 16 * kRowBytes;
  }

  FOVEATE_INLINE u32 lane_address(int first_row, int step) const {
    const int lane = lane_index();
    const int chunk = (step % 4 * 2 + lane / 16) ^ (lane % 8);
    return shared_address(slabs) + step / 4 * kSlabBytes + (first_row + lane % 16) * kRowBytes +
           chunk * 16;
  }
};

}  // namespace foveate
