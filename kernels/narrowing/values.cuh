// A warp turns the values of one group of keys, and rounds them to e4m3.
#pragma once

#include "kernels/narrowing/rows.cuh"
#include "kernels/tile/e4m3.cuh"

namespace foveate {

// Whether the stream's scale leaves all but a value's smallest entries their precision.
FOVEATE_INLINE bool suits(float scale, float size) {
  return size == 0 || (size >= scale / 4 && size <= kLargestE4M3 * scale);
}
FOVEATE_INLINE float value_scale_for(float size, float of_stream) {
  return suits(of_stream, size) || !is_finite(size) ? of_stream : power_of_two_below(size) / 128;
}

// A lane has four keys, as a thread of the loop has, and of those every eighth chunk.
template <NarrowingShape kShape, class Stored>
class GroupValues {
 public:
  FOVEATE_INLINE void load(const StreamRows<kShape, Stored>& rows, int first_key) {
    FOVEATE_UNROLL for (int i = 0; i < kQuad; ++i) {
      const Stored* row = rows.row(rows.params.value, first_key + key(i));
      FOVEATE_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
        chunks_[i][turn] = Chunk<Stored>::template of<kShape.value_size>(row, chunk(turn));
      }
    }
  }

  // It also writes each key's size. What is not finite becomes zeros, since 0 x NaN is NaN.
  FOVEATE_INLINE void store(u8* group, float stream_scale, float* sizes) {
    float inverses[kQuad];
    FOVEATE_UNROLL for (int i = 0; i < kQuad; ++i) {
      float size = 0;
      FOVEATE_UNROLL for (const auto& own : chunks_[i]) size = max_or_nan(size, own.size());
      FOVEATE_UNROLL for (int distance = kQuad; distance < kWarpSize; distance *= 2) {
        size = max_or_nan(size, __shfl_xor_sync(kAllLanes, size, distance));
      }
      if (lane_index() < kQuad) sizes[key(i)] = size;
      inverses[i] = __fdividef(1.F, value_scale_for(size, stream_scale));
      if (!is_finite(size)) {
        FOVEATE_UNROLL for (auto& own : chunks_[i]) own = {};
      }
    }
    FOVEATE_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
      FOVEATE_UNROLL for (int first = 0; first < kChunkColumns; first += kQuad) {
        u32 words[kQuad];
        FOVEATE_UNROLL for (int column = 0; column < kQuad; ++column) {
          const auto at = [&](int i) { return chunks_[i][turn].at(first + column) * inverses[i]; };
          words[column] = pack_e4m3(at(0), at(1), at(2), at(3));
        }
        // Each lane of a quad now takes all keys of one column.
        transpose_pair(words[0], words[1], 1), transpose_pair(words[2], words[3], 1);
        transpose_pair(words[0], words[2], 2), transpose_pair(words[1], words[3], 2);
        const int column = chunk(turn) * kChunkColumns + first + lane_index() % kQuad;
        if (column < kShape.value_columns()) {
          reinterpret_cast<uint4*>(group)[column] = {words[0], words[1], words[2], words[3]};
        }
      }
    }
  }

 private:
  static constexpr int kQuads = kWarpSize / kQuad;
  static constexpr int kTurns = ceil_div(kShape.value_size, kQuads* kChunkColumns);

  FOVEATE_INLINE static int key(int i) { return key_in_group(lane_index() % kQuad * kQuad + i); }
  FOVEATE_INLINE static int chunk(int turn) { return turn * kQuads + lane_index() / kQuad; }

  Chunk<Stored> chunks_[kQuad][kTurns];
};

}  // namespace foveate
