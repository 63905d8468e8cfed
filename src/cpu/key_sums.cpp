#include "src/cpu/key_sums.h"

#include <algorithm>

#include "src/cpu/parallel.h"
#include "src/cpu/planner.h"

namespace foveate::cpu {
namespace {

// More chains wait less for each other. But together their sums have no more rows than the query,
// unless both are small.
i64 count_chains_per_stream(const Attention& call, i64 streams, i64 tasks_per_stream) {
  constexpr i64 kWantedChains = 32, kFewRows = 1 << 14;
  const i64 room = std::max(call.rows(), kFewRows) / streams / std::max<i64>(call.shape.keys, 1);
  return std::max<i64>(1, std::min({ceil_div(kWantedChains, streams), tasks_per_stream, room}));
}

}  // namespace

KeySums::KeySums(const Attention& call, const Backward& backward, const Plan& plan, int lanes)
    : call_(call),
      backward_(backward),
      plan_(plan),
      streams_(backward.d_key.sizes[0] * call.key.sizes[1]),
      tasks_per_stream_(call.shape.batches * call.shape.heads / streams_ * plan.tiling.query_tiles),
      chains_per_stream_(count_chains_per_stream(call, streams_, tasks_per_stream_)),
      padded_keys_(round_up<i64>(call.shape.keys, kPairLines)),
      key_width_(round_up(call.head_size(), lanes)),
      value_width_(round_up(call.value_size(), lanes)),
      chains_(streams_ * chains_per_stream_),
      tiles_(chains_.size() * plan.tiling.key_tiles),
      sums_(chains_.size() * padded_keys_ * (key_width_ + value_width_)) {}

void KeySums::draw(Task& task) {
  const i64 chains = std::ssize(chains_);
  if (task.chain < 0) task.chain = begun_chains_++ % chains;
  while (!draw_from_chain(task)) {
    const i64 fresh = begun_chains_++;
    task.chain = fresh < chains ? fresh : (task.chain + 1) % chains;
  }
}

bool KeySums::draw_from_chain(Task& task) {
  Chain& chain = chains_[task.chain];
  const std::scoped_lock lock(chain.mutex);
  const i64 number = task.chain % chains_per_stream_ + chain.drawn * chains_per_stream_;
  if (number >= tasks_per_stream_) return false;
  ++chain.drawn;
  const i64 stream = task.chain / chains_per_stream_, member = number / plan_.tiling.query_tiles;
  const i64 key_heads = call_.key.sizes[1], group = call_.heads_per_key_head();
  task.batch = static_cast<int>(stream / key_heads + member / group);
  task.head = static_cast<int>(stream % key_heads * group + member % group);
  task.query_tile = static_cast<int>(number % plan_.tiling.query_tiles);
  task.turns.clear();
  // A failure after the first promise would keep later tasks waiting.
  task.turns.reserve(plan_.tiling.key_tiles);
  for_each_tile(plan_, task.batch, task.head, 1, task.query_tile, [&](int first_key, int, bool) {
    task.turns.push_back(tile_of(task.chain, first_key).promised++);
  });
  return true;
}

KeySums::Tile& KeySums::tile_of(i64 chain, int first_key) {
  return tiles_[chain * plan_.tiling.key_tiles + first_key / kTileKeys];
}

KeyGradients KeySums::sums_of(i64 chain, int first_key) const {
  float* keys = sums_.data() + chain * padded_keys_ * (key_width_ + value_width_);
  return {keys + i64{first_key} * key_width_,
          keys + padded_keys_ * key_width_ + i64{first_key} * value_width_};
}

void KeySums::clear(i64 chain, int first_key) const {
  const i64 rows = std::min<i64>(kTileKeys, padded_keys_ - first_key);
  const KeyGradients sums = sums_of(chain, first_key);
  std::fill_n(sums.keys, rows * key_width_, 0);
  std::fill_n(sums.values, rows * value_width_, 0);
}

void KeySums::write_tile(i64 stream, int first_key) {
  const i64 keys = std::min<i64>(kTileKeys, call_.shape.keys - first_key),
            first = stream * chains_per_stream_, key_heads = call_.key.sizes[1];
  if (tile_of(first, first_key).promised == 0) clear(first, first_key);
  const auto write = [&](const TensorView& to, float* KeyGradients::* which, i64 width,
                         float factor) {
    float* total = sums_of(first, first_key).*which;
    for (i64 chain = first + 1; chain < first + chains_per_stream_; ++chain) {
      if (tile_of(chain, first_key).promised == 0) continue;
      const float* own = sums_of(chain, first_key).*which;
      for (i64 i = 0; i < keys * width; ++i) total[i] += own[i];
    }
    for (i64 key = 0; key < keys; ++key) {
      write_row(to, stream / key_heads, stream % key_heads, first_key + key, total + key * width, 1,
                factor);
    }
  };
  write(backward_.d_key, &KeyGradients::keys, key_width_, backward_.by_query.score.factor);
  write(backward_.d_value, &KeyGradients::values, value_width_, call_.kept_scale);
}

void KeySums::write_gradients(int threads) {
  const i64 key_tiles = plan_.tiling.key_tiles;
  share_items(threads, streams_ * key_tiles, [&] {
    return [&](i64 item) {
      write_tile(item / key_tiles, static_cast<int>(item % key_tiles * kTileKeys));
    };
  });
}

}  // namespace foveate::cpu
