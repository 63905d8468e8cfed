// Built for AVX-512 BF16. Nothing here may call an inline function that the linker could merge
// with another build's.
#include "src/cpu/pair_kernels.h"

#include <immintrin.h>

#include "src/cpu/vector_math.h"
#include "src/cpu/x86/amx.h"

namespace foveate::cpu {
namespace {

constexpr __mmask16 kAllLanes = 0xffff;

FOVEATE_INLINE Ints load_words(const void* from) {
  return bit_cast<Ints>(_mm512_loadu_si512(from));
}

// Lane i of the result is lane `order[i]` of a and b laid end to end, in 16 bits or in 32.
FOVEATE_INLINE Ints pick_halves(Ints a, Ints b, Ints order) {
  return bit_cast<Ints>(_mm512_permutex2var_epi16(bit_cast<__m512i>(a), bit_cast<__m512i>(order),
                                                  bit_cast<__m512i>(b)));
}
FOVEATE_INLINE Ints pick_words(Ints a, Ints b, Ints order) {
  return bit_cast<Ints>(_mm512_permutex2var_epi32(bit_cast<__m512i>(a), bit_cast<__m512i>(order),
                                                  bit_cast<__m512i>(b)));
}
constexpr Ints kLaneNumbers{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// With both halves equal, for adding to an order of 16-bit lanes.
constexpr int kBothHalves = 0x10001;

FOVEATE_INLINE Ints pair_of(Floats even, Floats odd) {
  const Ints both = bit_cast<Ints>(_mm512_cvtne2ps_pbh(odd, even));
  return pick_halves(both, both, kLaneNumbers * kBothHalves + (kLanes << 16));
}

// Four lines of up to four vectors keep enough sums in flight, and divide every size.
template <int kVectors>
void multiply_lanes(const PairProduct& product, int lane) {
  constexpr int kLines = kVectors == 1 ? 8 : 4;
  const i64 stride = product.width / kLanes, row_size = product.row_size;
  for (; lane + kVectors * kLanes <= product.width; lane += kVectors * kLanes) {
    for (int first = 0; first < product.lines; first += kLines) {
      auto* to = reinterpret_cast<Floats*>(product.to + lane) + first * stride;
      const auto* lanes = reinterpret_cast<const Ints*>(product.lanes + lane);
      const u16* rows = product.rows + first * row_size;
      Floats sums[kLines * kVectors];
#pragma GCC unroll 16
      for (int i = 0; i < kLines * kVectors; ++i) {
        sums[i] = product.accumulate ? to[i / kVectors * stride + i % kVectors] : Floats{};
      }
      for (int left = product.depth; left > 0; left -= 2, lanes += stride, rows += 2) {
#pragma GCC unroll 16
        for (int i = 0; i < kLines * kVectors; ++i) {
          int pair = 0;
          __builtin_memcpy(&pair, rows + i / kVectors * row_size, sizeof pair);
          sums[i] = _mm512_dpbf16_ps(sums[i], bit_cast<__m512bh>(lanes[i % kVectors]),
                                     bit_cast<__m512bh>(pair + Ints{}));
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLines * kVectors; ++i) {
        to[i / kVectors * stride + i % kVectors] = sums[i];
      }
    }
  }
  if constexpr (kVectors > 1) multiply_lanes<kVectors / 2>(product, lane);
}

void multiply_vectors(const PairProduct& product) { multiply_lanes<4>(product, 0); }

// Good to 3e-6, far below the rounding to bf16 that follows. Tiny results become 0.
FOVEATE_INLINE Floats weight_of(Floats exponent) {
  const Floats x =
      _mm512_maskz_reduce_ps(kAllLanes, exponent, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const Floats power =
      1 + x * (0.693044844F + x * (0.241280208F + x * (0.0522424672F + x * 0.0134266886F)));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(exponent, splat(-100), _CMP_NLT_UQ), power,
                                exponent);
}

// Of one vector's lanes over `keys` lines. A NaN is passed over.
FOVEATE_INLINE Floats highest(const Floats* lines, i64 stride, int keys, Floats least) {
  const auto higher = [](Floats a, Floats b)
                          __attribute__((always_inline)) { return a > b ? a : b; };
  Floats tops[] = {least, least, least, least};
  for (; keys >= 4; keys -= 4, lines += 4 * stride) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) tops[i] = higher(lines[i * stride], tops[i]);
  }
  for (; keys > 0; --keys, lines += stride) tops[0] = higher(*lines, tops[0]);
  return higher(higher(tops[0], tops[1]), higher(tops[2], tops[3]));
}

template <bool kDrops>
bool softmax_of(const PairSoftmax& tile, SoftmaxState& state) {
  constexpr float kLargestExponent = 8, kLongestLag = 1e30F;
  const float scale = tile.scale;
  const float lag = tile.exact_maximum ? 0 : lesser(kLargestExponent / scale, kLongestLag);
  const i64 stride = tile.width / kLanes;
  const int keys = tile.keys, padded = round_up(keys, kPairDepth);
  bool rescales = false;
  for (int vector = 0; vector < stride; ++vector) {
    Floats* lines = reinterpret_cast<Floats*>(tile.scores) + vector;
    for (i64 at = 0; tile.kept != nullptr && at < keys * stride; at += stride) {
      const Ints kept = reinterpret_cast<const Ints*>(tile.kept)[vector + at];
      lines[at] = kept != 0 ? lines[at] : splat(-infinity());
    }
    for (int key = keys; key < padded; ++key) lines[key * stride] = splat(-infinity());

    Floats& maximum = reinterpret_cast<Floats*>(state.maximum)[vector];
    Floats top = highest(lines, stride, keys, maximum);
    top = top > maximum + lag ? top : maximum;
    rescales |= _mm512_cmp_ps_mask(top, maximum, _CMP_NEQ_UQ) != 0;
    const Floats rescale = weight_of((maximum - top) * scale);
    Floats added[2] = {};
#pragma GCC unroll 2
    for (int key = 0; key < padded; key += 2) {
      Floats weights[2];
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        const i64 at = (key + i) * stride;
        added[i] += weights[i] = weight_of((lines[at] - top) * scale);
        if (kDrops && key + i < keys) {
          const Ints undropped = reinterpret_cast<const Ints*>(tile.undropped)[vector + at];
          weights[i] = undropped != 0 ? weights[i] : Floats{};
        }
      }
      lines[key / 2 * stride] = bit_cast<Floats>(pair_of(weights[0], weights[1]));
    }
    Floats& sum = reinterpret_cast<Floats*>(state.sum)[vector];
    sum = sum * rescale + (added[0] + added[1]);
    maximum = top;
    reinterpret_cast<Floats*>(state.rescale)[vector] = rescale;
  }
  return rescales;
}

bool softmax(const PairSoftmax& tile, SoftmaxState& state) {
  return tile.undropped == nullptr ? softmax_of<false>(tile, state) : softmax_of<true>(tile, state);
}

void scale_lanes(float* values, const float* factors, int lines, int width) {
  const i64 stride = width / kLanes;
  for (int vector = 0; vector < stride; ++vector) {
    const Floats factor = reinterpret_cast<const Floats*>(factors)[vector];
    if (_mm512_cmp_ps_mask(factor, splat(1), _CMP_NEQ_UQ) == 0) continue;
    for (int line = 0; line < lines; ++line) {
      reinterpret_cast<Floats*>(values)[line * stride + vector] *= factor;
    }
  }
}

void pair_floats(u32* to, const float* from, int lines, int width) {
  const i64 stride = width / kLanes;
  auto* pairs = reinterpret_cast<Ints*>(to);
  for (int line = 0; line < round_up(lines, kPairDepth); line += 2) {
    const Floats* even = reinterpret_cast<const Floats*>(from) + line * stride;
    for (int i = 0; i < stride; ++i) {
      *pairs++ = pair_of(line < lines ? even[i] : Floats{},
                         line + 1 < lines ? even[stride + i] : Floats{});
    }
  }
}

void pair_rows(u32* to, const u16* from, int lines, int width, int row_size) {
  const Ints order = kLaneNumbers * kBothHalves + (2 * kLanes << 16);
  auto* pairs = reinterpret_cast<Ints*>(to);
  for (int line = 0; line < round_up(lines, kPairDepth); line += 2) {
    for (int first = 0; first < width; first += 2 * kLanes) {
      const auto read = [&](int at) __attribute__((always_inline)) {
        return at < lines ? load_words(from + i64{at} * row_size + first) : Ints{};
      };
      const Ints even = read(line), odd = read(line + 1);
      *pairs++ = pick_halves(even, odd, order);
      *pairs++ = pick_halves(even, odd, order + kLanes * kBothHalves);
    }
  }
}

// Zipping the upper half of a square with the lower, four times over, transposes it.
void transpose(void* to, const void* from, int rows, int columns) {
  const Ints zip = kLaneNumbers / 2 + kLaneNumbers % 2 * kLanes;
  for (i64 row = 0; row < rows; row += kLanes) {
    for (i64 column = 0; column < columns; column += kLanes) {
      Ints square[5][kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[0][i] = load_words(static_cast<const u32*>(from) + (row + i) * columns + column);
      }
#pragma GCC unroll 64
      for (int i = 0; i < 4 * kLanes; ++i) {
        const Ints* before = &square[i / kLanes][i % kLanes / 2];
        square[i / kLanes + 1][i % kLanes] =
            pick_words(before[0], before[kLanes / 2], zip + i % 2 * (kLanes / 2));
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        static_cast<Ints*>(to)[((column + i) * rows + row) / kLanes] = square[4][i];
      }
    }
  }
}

void narrow(u16* to, const float* from, int count, float factor) {
  for (int first = 0; first < count; first += kLanes) {
    const auto real = static_cast<__mmask16>(kAllLanes >> greater(first + kLanes - count, 0));
    const Floats values = _mm512_maskz_loadu_ps(real, from + first) * factor;
    _mm256_mask_storeu_epi16(to + first, real, bit_cast<__m256i>(_mm512_cvtneps_pbh(values)));
  }
}

void nothing() {}

}  // namespace

const PairKernels amx_pairs{amx::acquire, amx::release, amx::multiply, softmax, scale_lanes,
                            pair_floats,  pair_rows,    transpose,     narrow};
const PairKernels avx512_bf16_pairs{nothing,     nothing,   multiply_vectors, softmax, scale_lanes,
                                    pair_floats, pair_rows, transpose,        narrow};

}  // namespace foveate::cpu
