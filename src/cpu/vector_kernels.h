// The CPU's inner loops. They are built once for each instruction set.
//
// A tile lies transposed: one line of `width` lanes for each key or column, and one lane for each
// query. The softmax then never works across lanes, and both matmuls are the same loop.
#pragma once

#include <span>

#include "foveate/function.h"
#include "kernels/params/mla_cache.h"

namespace foveate::cpu {

constexpr int kTileQueries = 64, kTileKeys = 64, kTileEntries = kTileQueries * kTileKeys;
constexpr int kVectorAlignment = 64;

// The interpreter keeps a bool in a lane as wide as a float's.
template <class T>
using Lane = Choose<kSame<T, bool>, int, T>;

// to[line][lane] = carry[lane] * to[line][lane] + sum over i of scalars(line, i) * lanes[i][lane]
struct Product {
  float* to;
  const float* carry;  // If null, `to` is overwritten.
  const float* scalars;
  i64 line_stride, depth_stride;
  const float* lanes;
  int lines, depth, width;
};

struct SoftmaxState {
  alignas(kVectorAlignment) float maximum[kTileQueries];
  alignas(kVectorAlignment) float sum[kTileQueries];
  alignas(kVectorAlignment) float rescale[kTileQueries];  // For the output so far.
};

// From scores and the weights' gradients to weights and, in their place, the scores' gradients.
struct Weighing {
  const float* scores;          // May be `weights`.
  float *weights, *gradients;   // Without gradients, all is kept, and only `lse` is read.
  const int *kept, *undropped;  // Either may be null.
  const float *shift, *lse, *delta;
  float factor, kept_scale;
  int keys, width;
};

// Buffers are aligned and padded to whole vectors, and `to` overlaps no operand.
using Elementwise = void (*)(void* to, const void* const* operands, int count);

struct PairKernels;

struct VectorKernels {
  const char* name;
  int lanes;
  void (*multiply)(const Product& product);
  // Turns scores into weights, exp2(scale * (score - maximum)). `kept` may be null.
  void (*softmax)(float* scores, const int* kept, int keys, int width, float scale,
                  SoftmaxState& state);
  // to[lane] = the largest kept score. `kept` may be null.
  void (*largest)(float* to, const float* scores, const int* kept, int keys, int width);
  void (*weigh)(const Weighing& tile);
  // sums[lane] = carry[lane] * sums[lane] + the sum over keys of left[key][lane] * right[key][lane]
  void (*sum_products)(float* sums, const float* carry, const float* left, const float* right,
                       int keys, int width);
  void (*zero_unless)(float* values, const int* kept, int count);
  // A masked pair's factor may be NaN, so zeros stay zeros.
  void (*scale_nonzero)(float* values, const float* factors, int count);
  // Copies a matrix of floats of any format into dense rows of fp32.
  void (*widen)(float* to, const void* from, DType dtype, int rows, int columns, i64 row_stride,
                i64 column_stride);
  Elementwise (*elementwise)(Op op, DType dtype, DType operand, bool approximate);

  // sums[key] += the sum over lanes of weights[lane] * max(products[key][lane], floor)
  void (*sum_rectified)(const float* products, float floor, const float* weights, int keys,
                        int width, float* sums);
  // Its derivative: the products' gradients take their place, and the weights' are added up.
  void (*differentiate_rectified)(float* products, float floor, const float* weights, int keys,
                                  int width, const float* d_sums, float* d_weights);
  void (*add)(float* to, const float* from, int count);
  void (*quantize)(QuantizedRow& to, const float* from);
  void (*dequantize)(float* to, const QuantizedRow& from);
  void (*rank)(u32* to, const float* scores, int count);

  const PairKernels* pairs = nullptr;  // If the processor multiplies bf16.
};

// Those that this processor can run, best first.
std::span<const VectorKernels* const> supported_kernels();

const VectorKernels& best_kernels_for(DType dtype);

extern const VectorKernels avx512_kernels, avx2_kernels, baseline_kernels;

}  // namespace foveate::cpu
