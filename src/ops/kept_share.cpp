#include "src/ops/kept_share.h"

#include <algorithm>
#include <cmath>
#include <numbers>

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

int count_kept(const BoundFunction& mask, MaskShape shape) {
  const cpu::VectorKernels& kernels = *cpu::supported_kernels().front();
  cpu::TileFunction function(kernels, mask, true);
  cpu::TileRows rows(0, 0, 1, 0, kSamples, kernels.lanes);
  for (int lane = 0; lane < kSamples; ++lane) {
    rows.heads[lane] = static_cast<int>(lane % shape.heads);
    rows.queries[lane] = sample_at(lane, std::numbers::phi, shape.queries);
  }
  function.move_to(rows);
  const cpu::Buffer<int> kept(kSamples);
  int count = 0;
  for (int i = 0; i < kSamples; ++i) {
    function.evaluate(sample_at(i, std::numbers::sqrt2, shape.keys), 1, nullptr, kept.data());
    count += kSamples - static_cast<int>(std::count(kept.data(), kept.data() + kSamples, 0));
  }
  return count;
}

}  // namespace

std::string kept_share_of(const BoundFunction& mask, MaskShape shape) {
  if (mask.always_true) return "1";
  if (std::ranges::any_of(mask.program->tensor_words, [](int word) { return word >= 0; })) {
    return "unknown";
  }
  constexpr int kRemembered = 256, kMostHalvings = 6;
  static auto& shares = *new LruCache<std::string>(kRemembered);
  std::string key;
  append_bytes(key, &mask.program->id), append_bytes(key, &shape);
  append_bytes(key, mask.words.data(), mask.words.size());
  return *shares.get(key, [&] {
    const double share = std::max(count_kept(mask, shape), 1) / double{kSamples * kSamples};
    const int halvings = std::min(static_cast<int>(std::lround(-std::log2(share))), kMostHalvings);
    return std::make_shared<std::string>(halvings == 0 ? "1" : concat("1/", 1 << halvings));
  });
}

}  // namespace foveate
