#include "src/cpu/merge.h"

#include <cmath>
#include <vector>

#include "src/common/dtype.h"
#include "src/cpu/parallel.h"

namespace foveate::cpu {
namespace {

template <class Stored>
void merge_row(const MergeParams& params, i64 row, std::vector<float>& total) {
  float maximum = kLowestFloat, sum = 0;
  for (int part = 0; part < params.parts; ++part) {
    maximum = std::fmax(maximum, params.lses[part * params.rows + row]);
  }
  std::ranges::fill(total, 0);
  for (int part = 0; part < params.parts; ++part) {
    const i64 own = part * params.rows + row;
    if (params.lses[own] == -infinity()) continue;
    const float weight = std::exp(params.lses[own] - maximum);
    const Stored* out = static_cast<const Stored*>(params.outs) + own * params.columns;
    sum += weight;
#pragma omp simd
    for (int i = 0; i < params.columns; ++i) total[i] += weight * decode(out[i]);
  }
  params.lse[row] = maximum + std::log(sum);
  const float factor = sum == 0 ? 0 : 1 / sum;
  Stored* to = static_cast<Stored*>(params.out) + row * params.columns;
#pragma omp simd
  for (int i = 0; i < params.columns; ++i) to[i] = encode<Stored>(total[i] * factor);
}

}  // namespace

void run_merge(DType dtype, const MergeParams& params, int threads) {
  constexpr i64 kRowsPerItem = 64;
  with_float_type(dtype, [&]<class Stored>() {
    share_items(threads, ceil_div(params.rows, kRowsPerItem), [&] {
      return [&, total = std::vector<float>(params.columns)](i64 item) mutable {
        const i64 end = std::min(params.rows, (item + 1) * kRowsPerItem);
        for (i64 row = item * kRowsPerItem; row < end; ++row) merge_row<Stored>(params, row, total);
      };
    });
  });
}

}  // namespace foveate::cpu
