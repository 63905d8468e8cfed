// The CPU's inner loops for bf16, on processors that multiply it directly: with AMX, or with
// AVX-512 BF16. Both take two neighbours along the summed axis as one 32-bit pair.
#pragma once

#include "src/cpu/vector_kernels.h"

namespace foveate::cpu {

// Lines and lanes come in multiples of the first, and a summed axis in multiples of the second.
constexpr int kPairLines = 16, kPairDepth = 32;

// to[line][lane] (+)= sum over i of rows[line][i] * lanes[i / 2][lane][i % 2]
struct PairProduct {
  float* to;
  bool accumulate;
  const u16* rows;  // Dense, each `row_size` long.
  int row_size;
  const u32* lanes;
  int lines, depth, width;
};

struct PairSoftmax {
  float* scores;                // The weights take their place, as [key / 2][lane] pairs.
  const int *kept, *undropped;  // Either may be null.
  int keys, width;
  float scale;
  bool exact_maximum;  // If not, the maximum lags behind a little, which spares most rescaling.
};

struct PairKernels {
  // A thread calls these around its calls to `multiply`.
  void (*acquire)(), (*release)();
  void (*multiply)(const PairProduct& product);
  // Returns whether the output so far must be rescaled.
  bool (*softmax)(const PairSoftmax& tile, SoftmaxState& state);
  void (*scale_lanes)(float* values, const float* factors, int lines, int width);
  // These two write [line / 2][lane] pairs, with zeros up to a multiple of kPairDepth lines.
  void (*pair_floats)(u32* to, const float* from, int lines, int width);
  void (*pair_rows)(u32* to, const u16* from, int lines, int width, int row_size);
  // Of a dense matrix of 32-bit words.
  void (*transpose)(void* to, const void* from, int rows, int columns);
  // Any count and alignment will do.
  void (*narrow)(u16* to, const float* from, int count, float factor);
};

extern const PairKernels amx_pairs, avx512_bf16_pairs;

}  // namespace foveate::cpu
