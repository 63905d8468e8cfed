// A thread's part of a row, on its way to 8 bits.
#pragma once

#include "kernels/expr/element.h"
#include "kernels/hw/warp.cuh"
#include "kernels/params/narrowing.h"

namespace foveate {

constexpr int kChunkColumns = 8;
constexpr float kLeastSize = 0x1p-100F;  // So that a scale's inverse is finite.

template <class Stored>
struct alignas(kChunkColumns * sizeof(Stored)) Chunk {
  Stored values[kChunkColumns];

  // Zeros past the row's end, and without a row.
  template <int kColumns>
  FOVEATE_INLINE static Chunk of(const Stored* row, int index) {
    using Bits = Choose<sizeof(Stored) == 1, uint2, uint4>;
    constexpr int kWhole = kColumns / kChunkColumns;
    Bits bits{};
    if (row != nullptr && index < kWhole) bits = reinterpret_cast<const Bits*>(row)[index];
    Chunk chunk = bit_cast<Chunk>(bits);
    FOVEATE_UNROLL for (int i = 0; i < kColumns % kChunkColumns; ++i) {
      if (row != nullptr && index == kWhole) chunk.values[i] = row[kWhole * kChunkColumns + i];
    }
    return chunk;
  }

  FOVEATE_INLINE float at(int index) const { return decode(values[index]); }
  FOVEATE_INLINE float size() const {
    float largest = 0;
    FOVEATE_UNROLL for (int i = 0; i < kChunkColumns; ++i) {
      largest = max_or_nan(largest, fabsf(at(i)));
    }
    return largest;
  }
};

FOVEATE_INLINE bool is_finite(float size) { return size < infinity(); }
FOVEATE_INLINE float power_of_two_below(float size) {
  return bit_cast<float>(bit_cast<u32>(fmaxf(size, kLeastSize)) & 0x7f800000);
}

template <int kLanes>
FOVEATE_INLINE float size_across(float size) {
  return reduce_lanes<kLanes>(size, max_or_nan);
}

// Of a query or a key. Its chunks lie far apart, since large channels come in clusters.
template <NarrowingShape kShape, class Stored>
struct RowPart {
  static constexpr int kChunks = kRotatedColumns / kChunkColumns;
  static constexpr int kParts = kShape.key_columns() / kRotatedColumns;
  Chunk<Stored> chunks[kChunks];

  FOVEATE_INLINE static int part() { return threadIdx.x % kShape.lanes(); }
  FOVEATE_INLINE static bool is_used() { return kParts == kShape.lanes() || part() < kParts; }

  FOVEATE_INLINE void load(const Stored* row) {
    FOVEATE_UNROLL for (int i = 0; i < kChunks; ++i) {
      chunks[i] = Chunk<Stored>::template of<kShape.head_size>(is_used() ? row : nullptr, index(i));
    }
  }

  // Calls `visit(index, entry, the centre's entry)`.
  template <class Visit>
  FOVEATE_INLINE void beside(const float* centre, Visit visit) const {
    FOVEATE_UNROLL for (int i = 0; i < kRotatedColumns; i += 4) {
      float4 four{};
      if (is_used()) {
        four = *reinterpret_cast<const float4*>(centre + index(i / kChunkColumns) * kChunkColumns +
                                                i % kChunkColumns);
      }
      const float others[] = {four.x, four.y, four.z, four.w};
      FOVEATE_UNROLL for (int j = 0; j < 4; ++j) {
        visit(i + j, chunks[i / kChunkColumns].at(i % kChunkColumns + j), others[j]);
      }
    }
  }

 private:
  FOVEATE_INLINE static int index(int chunk) { return chunk * kParts + part(); }
};

template <NarrowingShape kShape>
struct RotatedPart {
  static constexpr float kLargest = 127;
  float values[kRotatedColumns];

  // By Hadamard's matrix, which multiplies every product by kRotatedColumns. It returns the size of
  // the whole row.
  FOVEATE_INLINE float rotate() {
    FOVEATE_UNROLL for (int distance = 1; distance < kRotatedColumns; distance *= 2) {
      FOVEATE_UNROLL for (int i = 0; i < kRotatedColumns; ++i) {
        if ((i & distance) != 0) continue;
        const float low = values[i], high = values[i + distance];
        values[i] = low + high, values[i + distance] = low - high;
      }
    }
    float size = 0;
    FOVEATE_UNROLL for (const float value : values) size = max_or_nan(size, fabsf(value));
    return size_across<kShape.lanes()>(size);
  }

  FOVEATE_INLINE static float scale_for(float size) {
    return is_finite(size) ? fmaxf(size, kLeastSize) * (1 / kLargest) : infinity() - infinity();
  }

  // Queries and keys have their columns in the same order, so any order will do.
  FOVEATE_INLINE void store(u8* row, float scale) const {
    using Part = RowPart<kShape, Half>;
    if (!Part::is_used()) return;
    const float inverse = __fdividef(1.F, scale);
    const auto rounded = [&](int i) { return bit_cast<u32>(fmaf(values[i], inverse, 0x1.8p23F)); };
    const auto four = [&](int i) {
      return __byte_perm(__byte_perm(rounded(i), rounded(i + 1), 0x40),
                         __byte_perm(rounded(i + 2), rounded(i + 3), 0x40), 0x5410);
    };
    FOVEATE_UNROLL for (int i = 0; i < kRotatedColumns; i += 16) {
      reinterpret_cast<uint4*>(row)[i / 16 * Part::kParts + Part::part()] = {
          four(i), four(i + 4), four(i + 8), four(i + 12)};
    }
  }
};

// Where a stream's keys and values come from.
template <NarrowingShape kShape, class Stored>
struct StreamRows {
  const NarrowingParams& params;
  int stream, keys;

  // Null past the end, and on a page that is hidden.
  FOVEATE_INLINE const Stored* row(const StridedRows& tensor, int key) const {
    if (key >= keys) return nullptr;
    const int batch = static_cast<u32>(stream) / params.key_heads,
              head = stream - batch * params.key_heads;
    const KeyPlace at = kShape.paged ? params.pages.place(batch, key) : KeyPlace{batch, key};
    return kShape.paged && at.page < 0 ? nullptr : tensor.row<Stored>(at.page, head, at.row);
  }
};

}  // namespace foveate
