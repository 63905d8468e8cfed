// Built once for each instruction set, with FOVEATE_ISA naming it. Nothing here may call an inline
// function that the linker could merge with another build's.
#include "src/cpu/vector_kernels.h"

#include <utility>

#include "kernels/params/indexer.h"
#include "src/cpu/vector_math.h"
#include "src/expr/operations.h"

namespace foveate::cpu {
namespace {

constexpr int kBlockVectors = kVectorRegisters / 8;
constexpr int kBlockLines = 6;

template <int kLines, int kVectors>
void multiply_block(const Product& product, int first_line, int first_lane) {
  const i64 stride = product.width / kLanes, line_stride = product.line_stride;
  auto* to = reinterpret_cast<Floats*>(product.to + first_lane) + first_line * stride;
  const auto* lanes = reinterpret_cast<const Floats*>(product.lanes + first_lane);
  const float* scalars = product.scalars + first_line * line_stride;
  Floats sums[kLines][kVectors] = {};
  for (int left = product.depth; left > 0;
       --left, lanes += stride, scalars += product.depth_stride) {
#pragma GCC unroll 8
    for (int line = 0; line < kLines; ++line) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) sums[line][i] += scalars[line * line_stride] * lanes[i];
    }
  }
  const auto* carry = reinterpret_cast<const Floats*>(product.carry);
#pragma GCC unroll 8
  for (int line = 0; line < kLines; ++line) {
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      Floats& result = to[line * stride + i];
      result = carry == nullptr ? sums[line][i]
                                : result * carry[first_lane / kLanes + i] + sums[line][i];
    }
  }
}

template <int kLines, int kVectors>
void multiply_lines(const Product& product, int line, int first_lane) {
  for (; line + kLines <= product.lines; line += kLines) {
    multiply_block<kLines, kVectors>(product, line, first_lane);
  }
  if constexpr (kLines > 1) {
    multiply_lines<(kLines > 4 ? 4 : kLines / 2), kVectors>(product, line, first_lane);
  }
}

template <int kVectors>
void multiply_lanes(const Product& product, int lane) {
  for (; lane + kVectors * kLanes <= product.width; lane += kVectors * kLanes) {
    // A single vector needs more lines to keep enough sums in flight.
    multiply_lines<(kVectors == 1 ? 8 : kBlockLines), kVectors>(product, 0, lane);
  }
  if constexpr (kVectors > 1) multiply_lanes<kVectors / 2>(product, lane);
}

void multiply(const Product& product) { multiply_lanes<kBlockVectors>(product, 0); }

void softmax(float* scores, const int* kept, int keys, int width, float scale,
             SoftmaxState& state) {
  const int stride = width / kLanes, count = keys * stride;
  auto* lines = reinterpret_cast<Floats*>(scores);
  if (kept != nullptr) {
    const auto* keeps = reinterpret_cast<const Ints*>(kept);
    for (int i = 0; i < count; ++i) lines[i] = keeps[i] != 0 ? lines[i] : splat(-infinity());
  }
  for (int vector = 0; vector < stride; ++vector) {
    Floats& maximum = reinterpret_cast<Floats*>(state.maximum)[vector];
    Floats top = maximum;
    for (int i = vector; i < count; i += stride) top = lines[i] > top ? lines[i] : top;
    const Floats rescale = exp2_of_negative((maximum - top) * scale);
    Floats added{};
    for (int i = vector; i < count; i += stride) {
      added += lines[i] = exp2_of_negative((lines[i] - top) * scale);
    }
    Floats& sum = reinterpret_cast<Floats*>(state.sum)[vector];
    sum = sum * rescale + added;
    maximum = top;
    reinterpret_cast<Floats*>(state.rescale)[vector] = rescale;
  }
}

void largest(float* to, const float* scores, const int* kept, int keys, int width) {
  const auto* lines = reinterpret_cast<const Floats*>(scores);
  const auto* keeps = reinterpret_cast<const Ints*>(kept);
  for (int vector = 0, stride = width / kLanes; vector < stride; ++vector) {
    Floats top = splat(-infinity());
    for (int i = vector; i < keys * stride; i += stride) {
      const Floats score = kept == nullptr ? lines[i] : (keeps[i] != 0 ? lines[i] : top);
      top = score > top ? score : top;
    }
    reinterpret_cast<Floats*>(to)[vector] = top;
  }
}

void weigh(const Weighing& tile) {
  const int stride = tile.width / kLanes;
  const auto* scores = reinterpret_cast<const Floats*>(tile.scores);
  const auto* kept = reinterpret_cast<const Ints*>(tile.kept);
  const auto* undropped = reinterpret_cast<const Ints*>(tile.undropped);
  auto* weights = reinterpret_cast<Floats*>(tile.weights);
  auto* gradients = reinterpret_cast<Floats*>(tile.gradients);
  const float factor = tile.factor, kept_scale = tile.kept_scale;
  for (int vector = 0, count = tile.keys * stride; vector < stride; ++vector) {
    const Floats lse = reinterpret_cast<const Floats*>(tile.lse)[vector];
    const auto weight_of = [&](Floats score) {
      return exp2_of_negative((score * factor - lse) * kLog2E);
    };
    if (gradients == nullptr) {
      for (int i = vector; i < count; i += stride) weights[i] = weight_of(scores[i]);
      continue;
    }
    const Floats shift = reinterpret_cast<const Floats*>(tile.shift)[vector],
                 delta = reinterpret_cast<const Floats*>(tile.delta)[vector];
    for (int i = vector; i < count; i += stride) {
      Floats weight = weight_of(scores[i] - shift), gradient = gradients[i];
      if (kept != nullptr) weight = kept[i] != 0 ? weight : Floats{};
      if (undropped != nullptr) gradient = undropped[i] != 0 ? gradient * kept_scale : Floats{};
      gradients[i] = weight * (gradient - delta);
      weights[i] = undropped == nullptr ? weight : (undropped[i] != 0 ? weight : Floats{});
    }
  }
}

void sum_products(float* sums, const float* carry, const float* left, const float* right, int keys,
                  int width) {
  for (int vector = 0, stride = width / kLanes; vector < stride; ++vector) {
    Floats added{};
    for (int i = vector; i < keys * stride; i += stride) {
      added += reinterpret_cast<const Floats*>(left)[i] * reinterpret_cast<const Floats*>(right)[i];
    }
    Floats& sum = reinterpret_cast<Floats*>(sums)[vector];
    sum = sum * reinterpret_cast<const Floats*>(carry)[vector] + added;
  }
}

void zero_unless(float* values, const int* kept, int count) {
#pragma omp simd
  for (int i = 0; i < count; ++i) values[i] = kept[i] != 0 ? values[i] : 0;
}

void scale_nonzero(float* values, const float* factors, int count) {
  auto* lines = reinterpret_cast<Floats*>(values);
  for (int i = 0; i * kLanes < count; ++i) {
    lines[i] = lines[i] != 0 ? lines[i] * reinterpret_cast<const Floats*>(factors)[i] : Floats{};
  }
}

template <class Stored>
void widen_from(float* __restrict to, const Stored* from, int rows, int columns, i64 row_stride,
                i64 column_stride) {
  for (int row = 0; row < rows; ++row, to += columns, from += row_stride) {
    if (column_stride == 1) {
      for (int i = 0; i < columns; ++i) to[i] = decode(from[i]);
    } else {
      for (int i = 0; i < columns; ++i) to[i] = decode(from[i * column_stride]);
    }
  }
}

void widen(float* to, const void* from, DType dtype, int rows, int columns, i64 row_stride,
           i64 column_stride) {
  const auto from_format = [&]<class Stored>() {
    widen_from(to, static_cast<const Stored*>(from), rows, columns, row_stride, column_stride);
  };
  if (dtype == DType::kFloat8E4M3) return from_format.operator()<Float8E4M3>();
  with_float_type(dtype, from_format);
}

// NaN stays.
FOVEATE_INLINE Floats rectified(Floats x, float floor) { return x < floor ? splat(floor) : x; }

void sum_rectified(const float* products, float floor, const float* weights, int keys, int width,
                   float* sums) {
  const auto* lines = reinterpret_cast<const Floats*>(products);
  for (int key = 0; key < keys; ++key) {
    Floats sum{};
    for (int i = 0; i * kLanes < width; ++i) {
      sum += reinterpret_cast<const Floats*>(weights)[i] * rectified(*lines++, floor);
    }
    sums[key] += sum_of_lanes(sum);
  }
}

void differentiate_rectified(float* products, float floor, const float* weights, int keys,
                             int width, const float* d_sums, float* d_weights) {
  auto* lines = reinterpret_cast<Floats*>(products);
  for (int key = 0; key < keys; ++key) {
    for (int i = 0; i * kLanes < width; ++i, ++lines) {
      reinterpret_cast<Floats*>(d_weights)[i] += d_sums[key] * rectified(*lines, floor);
      *lines =
          *lines <= floor ? Floats{} : d_sums[key] * reinterpret_cast<const Floats*>(weights)[i];
    }
  }
}

void add(float* __restrict to, const float* from, int count) {
  for (int i = 0; i < count; ++i) to[i] += from[i];
}

void quantize(QuantizedRow& __restrict to, const float* from) {
  for (int tile = 0; tile < QuantizedRow::kTiles; ++tile) {
    const int first = tile * QuantizedRow::kTileSize, end = first + QuantizedRow::kTileSize;
    float largest = 0;
#pragma omp simd reduction(max : largest)
    for (int i = first; i < end; ++i) largest = greater(largest, __builtin_fabsf(from[i]));
    const float scale = to.scales[tile] = scale_for(largest);
    for (int i = first; i < end; ++i) to.latent[i] = encode_e4m3(from[i] / scale);
  }
  for (int i = 0; i < kRotarySize; ++i) to.rotary[i] = encode<BFloat16>(from[kLatentSize + i]);
}

// Through bf16, as on a GPU.
void dequantize(float* __restrict to, const QuantizedRow& from) {
  for (int tile = 0; tile < QuantizedRow::kTiles; ++tile) {
    for (int i = tile * QuantizedRow::kTileSize; i < (tile + 1) * QuantizedRow::kTileSize; ++i) {
      to[i] = decode(encode<BFloat16>(decode(from.latent[i]) * from.scales[tile]));
    }
  }
  for (int i = 0; i < kRotarySize; ++i) to[kLatentSize + i] = decode(from.rotary[i]);
}

void rank(u32* __restrict to, const float* scores, int count) {
  for (int i = 0; i < count; ++i) to[i] = rank_of(scores[i]);
}

template <class Operation, class... Types>
void apply_each(void* to, const void* const* operands, int count) {
  [&]<std::size_t... kAt>(std::index_sequence<kAt...>) {
    using Result = decltype(op::apply(Operation{}, Types{}...));
    [&](Lane<Result>* __restrict results, const Lane<Types>*... values) {
#pragma omp simd
      for (int i = 0; i < count; ++i) {
        results[i] = op::apply(Operation{}, static_cast<Types>(values[i])...);
      }
    }(static_cast<Lane<Result>*>(to), static_cast<const Lane<Types>*>(operands[kAt])...);
  }(std::index_sequence_for<Types...>{});
}

template <class Operation>
void approximate_each(void* to, const void* const* operands, int count) {
  const auto* values = static_cast<const Floats*>(operands[0]);
  for (int i = 0; i * kLanes < count; ++i) {
    static_cast<Floats*>(to)[i] = approximate(Operation{}, values[i]);
  }
}

Elementwise elementwise(Op op, DType dtype, DType operand, bool may_approximate) {
  return with_operation<Elementwise>(
      op, dtype, operand, [&]<class Operation, class... Types>(Operation, Operands<Types...>) {
        if constexpr (op::OneOf<Operation, op::Exp, op::Exp2, op::Sigmoid, op::Tanh> &&
                      (kSame<Types, float> && ...)) {
          if (may_approximate) return Elementwise{approximate_each<Operation>};
        }
        return Elementwise{apply_each<Operation, Types...>};
      });
}

}  // namespace

#define FOVEATE_TABLE(isa)                                   \
  const VectorKernels isa##_kernels{#isa,                    \
                                    kLanes,                  \
                                    multiply,                \
                                    softmax,                 \
                                    largest,                 \
                                    weigh,                   \
                                    sum_products,            \
                                    zero_unless,             \
                                    scale_nonzero,           \
                                    widen,                   \
                                    elementwise,             \
                                    sum_rectified,           \
                                    differentiate_rectified, \
                                    add,                     \
                                    quantize,                \
                                    dequantize,              \
                                    rank};
#define FOVEATE_TABLE_FOR(isa) FOVEATE_TABLE(isa)
FOVEATE_TABLE_FOR(FOVEATE_ISA)

}  // namespace foveate::cpu
