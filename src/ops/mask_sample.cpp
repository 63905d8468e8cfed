#include "src/ops/mask_sample.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "src/common/lru_cache.h"
#include "src/common/text.h"
#include "src/cpu/buffer.h"
#include "src/cpu/tile_function.h"

namespace foveate {
namespace {

constexpr int kSamples = cpu::kTileQueries;  // Along each axis.

// Multiples of an irrational number fall in step with no pattern.
int sample_at(int index, double irrational, i64 length) {
  return static_cast<int>(std::fmod((index + 1) * irrational, 1) * static_cast<double>(length));
}

// For each sampled pair that is kept, its query minus its key.
std::vector<i64> kept_offsets(const BoundFunction& mask, MaskShape shape) {
  const cpu::VectorKernels& kernels = *cpu::supported_kernels().front();
  cpu::TileFunction function(kernels, mask, true);
  cpu::TileRows rows(0, 0, 1, 0, kSamples, kernels.lanes);
  for (int lane = 0; lane < kSamples; ++lane) {
    rows.heads[lane] = static_cast<int>(lane % shape.heads);
    rows.queries[lane] = sample_at(lane, std::numbers::phi, shape.queries);
  }
  function.move_to(rows);
  const cpu::Buffer<int> kept(kSamples);
  std::vector<i64> offsets;
  for (int i = 0; i < kSamples; ++i) {
    const int key = sample_at(i, std::numbers::sqrt2, shape.keys);
    function.evaluate(key, 1, nullptr, kept.data());
    for (int lane = 0; lane < kSamples; ++lane) {
      if (kept.data()[lane] != 0) offsets.push_back(i64{rows.queries[lane]} - key);
    }
  }
  return offsets;
}

}  // namespace

MaskSample sample_of(const BoundFunction& mask, MaskShape shape) {
  if (mask.always_true) return {"1"};
  if (std::ranges::any_of(mask.program->tensor_words, [](int word) { return word >= 0; })) {
    return {"unknown"};
  }
  constexpr int kRemembered = 256, kMostHalvings = 6, kFewestToShowBand = 4;
  static auto& samples = *new LruCache<MaskSample>(kRemembered);
  return *samples.get(mask.key_with(shape), [&] {
    const std::vector<i64> offsets = kept_offsets(mask, shape);
    const int kept = static_cast<int>(offsets.size());
    const double share = std::max(kept, 1) / double{kSamples * kSamples};
    const int halvings = std::min(static_cast<int>(std::lround(-std::log2(share))), kMostHalvings);
    MaskSample sample{halvings == 0 ? "1" : concat("1/", 1 << halvings)};
    if (kept >= kFewestToShowBand) {
      sample.band = std::ranges::max(offsets) - std::ranges::min(offsets) + 1;
    }
    return std::make_shared<MaskSample>(sample);
  });
}

}  // namespace foveate
