#include "src/cpu/backward.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "src/cpu/backward_products.h"
#include "src/cpu/captured_sums.h"
#include "src/cpu/parallel.h"
#include "src/cpu/planner.h"
#include "src/cpu/tile_mask.h"

namespace foveate::cpu {
namespace {

// The tiles of queries that share a head of keys are dealt out to a few parts. Each part sums the
// keys' and values' gradients by itself, and the parts are added in order.
class KeySums {
 public:
  KeySums(const Attention& call, const Backward& backward, int lanes)
      : key_heads(call.key.sizes[1]),
        streams(backward.d_key.sizes[0] * key_heads),
        members(call.shape.batches * call.shape.heads / streams),
        query_tiles(ceil_div<i64>(call.shape.queries, kTileQueries)),
        parts(std::min(ceil_div(kWantedParts, streams), members * query_tiles)),
        key_width(round_up(call.head_size(), lanes)),
        value_width(round_up(call.value_size(), lanes)),
        lanes(lanes),
        keys_(round_up<i64>(call.shape.keys, kPairLines)),
        sums_(streams * parts * size()) {}

  i64 size() const { return keys_ * (key_width + value_width); }
  float* of_keys(i64 part) const { return sums_.data() + part * size(); }
  float* of_values(i64 part) const { return of_keys(part) + keys_ * key_width; }

  const i64 key_heads, streams, members, query_tiles, parts;
  const int key_width, value_width, lanes;

 private:
  static constexpr i64 kWantedParts = 32;
  i64 keys_;
  Buffer<float> sums_;
};

template <class Products>
class Worker {
 public:
  Worker(const VectorKernels& kernels, const Attention& call, const Backward& backward,
         const OwnedPlan& plan, const KeySums& sums, SharedSums captured,
         const auto&... for_products)
      : kernels_(kernels),
        call_(call),
        backward_(backward),
        plan_(plan),
        sums_(sums),
        captured_(captured),
        mask_(kernels, call.mask, plan.bits, false),
        score_(kernels, backward.by_query.score, false),
        products_(kernels, call, backward, for_products...) {
    if (call.dropout) dropout_.emplace(kernels, *call.dropout, false);
  }

  void operator()(i64 part) {
    part_ = part;
    std::fill_n(sums_.of_keys(part), sums_.size(), 0);
    const i64 stream = part / sums_.parts, group = call_.heads_per_key_head();
    for (i64 task = part % sums_.parts; task < sums_.members * sums_.query_tiles;
         task += sums_.parts) {
      const i64 member = task / sums_.query_tiles;
      run_task(static_cast<int>(stream / sums_.key_heads + member / group),
               static_cast<int>(stream % sums_.key_heads * group + member % group),
               static_cast<int>(task % sums_.query_tiles));
    }
  }

 private:
  void run_task(int batch, int head, int query_tile) {
    begin({batch, head, 1, query_tile * kTileQueries, plan_.tiling.queries_in(query_tile),
           sums_.lanes});
    for_each_tile(plan_, batch, head, 1, query_tile,
                  [&](int first_key, int keys, bool partial) { step(first_key, keys, partial); });
    products_.write(rows_, backward_.by_query.score.factor);
    captured_.flush();
  }

  void begin(const TileRows& rows) {
    rows_ = rows;
    mask_.move_to(rows_);
    score_.move_to(rows_);
    if (dropout_) dropout_->move_to(rows_);
    products_.begin(rows_);
    const i64 first_row =
        (rows.batch * call_.shape.heads + rows.heads[0]) * call_.shape.queries + rows.queries[0];
    for (int lane = 0; lane < rows.width; ++lane) {
      const RowTerms terms =
          lane < rows.count
              ? backward_.rows.terms(first_row + lane, rows.heads[0], output_times_gradient(lane))
              : RowTerms::without_weights();
      lse_[lane] = terms.lse;
      delta_[lane] = terms.delta;
    }
  }

  float output_times_gradient(int lane) const {
    const int size = call_.value_size();
    const KeyTile row{rows_.batch, rows_.heads[0], rows_.queries[lane], 1};
    const float* out = dense_rows(kernels_, call_.results.out, row, &widened_[0]);
    const float* d_out = dense_rows(kernels_, backward_.d_out, row, &widened_[size]);
    return std::transform_reduce(out, out + size, d_out, 0.F);
  }

  void step(int first_key, int keys, bool partial) {
    const KeyTile tile{rows_.batch, rows_.heads[0] / call_.heads_per_key_head(), first_key, keys};
    products_.recompute(tile, weights_.data(), d_scores_.data());
    if (partial) mask_.evaluate(first_key, keys, kept_.data());
    if (dropout_) dropout_->evaluate(first_key, keys, nullptr, undropped_.data());
    differentiate(first_key, keys, partial);
    products_.accumulate(tile, weights_.data(), d_scores_.data(),
                         {sums_.of_keys(part_) + i64{first_key} * sums_.key_width,
                          sums_.of_values(part_) + i64{first_key} * sums_.value_width});
  }

  void differentiate(int first_key, int keys, bool partial) {
    const auto weigh = [&](const float* scores, float factor, int start, int count) {
      kernels_.weigh({scores, &weights_[start], &d_scores_[start],
                      partial ? &kept_[start] : nullptr, dropout_ ? &undropped_[start] : nullptr,
                      lse_.data(), delta_.data(), factor, call_.kept_scale, count / rows_.width,
                      rows_.width});
    };
    const BoundFunction& score = backward_.by_query.score;
    if (backward_.plain_score) return weigh(weights_.data(), score.factor, 0, keys * rows_.width);
    const std::vector<int>& results = score.program->results;
    score_.each_strip(first_key, keys, weights_.data(),
                      [&](const Routine& strip, int start, int count) {
                        weigh(strip.values<float>(results[0]), 1, start, count);
                        float* gradients = &d_scores_[start];
                        for (std::size_t read = 2; read < results.size(); read += 2) {
                          const auto* amounts = strip.values<float>(results[read]);
                          const auto* offsets = strip.values<i64>(results[read + 1]);
                          for (int i = 0; i < count; ++i) {
                            if (gradients[i] != 0) {
                              captured_.add(offsets[i], gradients[i] * amounts[i]);
                            }
                          }
                        }
                        kernels_.scale_nonzero(gradients, strip.values<float>(results[1]), count);
                      });
  }

  const VectorKernels& kernels_;
  const Attention& call_;
  const Backward& backward_;
  const Plan& plan_;
  const KeySums& sums_;
  CapturedSums captured_;
  i64 part_ = 0;
  TileRows rows_;
  TileMask mask_;
  TileFunction score_;
  Products products_;
  std::optional<TileFunction> dropout_;
  Buffer<float> lse_{kTileQueries}, delta_{kTileQueries},
      widened_{2 * std::size_t(call_.value_size())};
  Buffer<float> weights_{kTileEntries}, d_scores_{kTileEntries};
  Buffer<int> kept_{kTileEntries}, undropped_{kTileEntries};
};

// Adds up the parts for one tile of keys.
void finish_keys(const Attention& call, const Backward& backward, const KeySums& sums, i64 stream,
                 i64 first_key) {
  const i64 keys = std::min<i64>(kTileKeys, call.shape.keys - first_key);
  const auto finish = [&](const TensorView& to, float* first_part, int width, float factor) {
    float* total = first_part + first_key * width;
    for (i64 part = 1; part < sums.parts; ++part) {
      const float* own = total + part * sums.size();
      for (i64 i = 0; i < keys * width; ++i) total[i] += own[i];
    }
    for (i64 key = 0; key < keys; ++key) {
      write_row(to, stream / sums.key_heads, stream % sums.key_heads, first_key + key,
                total + key * width, 1, factor);
    }
  };
  finish(backward.d_key, sums.of_keys(stream * sums.parts), sums.key_width,
         backward.by_query.score.factor);
  finish(backward.d_value, sums.of_values(stream * sums.parts), sums.value_width, call.kept_scale);
}

}  // namespace

void run_backward(const VectorKernels& kernels, const Attention& call, const Backward& backward,
                  int threads) {
  const OwnedPlan plan = plan_for(kernels, call, threads);
  const bool in_pairs = uses_pairs(kernels, call.query.dtype);
  // Here the lanes are a summed axis too.
  const KeySums sums(call, backward, in_pairs ? kPairDepth : kernels.lanes);
  std::vector<ExactSum> exact(backward.captured_count);
  const SharedSums captured{backward.d_captured, exact.data(), backward.captured_count};
  std::fill_n(captured.values, captured.count, 0);
  const auto run = [&]<class Products>(const auto&... for_products) {
    share_items(threads, sums.streams * sums.parts, [&] {
      return Worker<Products>(kernels, call, backward, plan, sums, captured, for_products...);
    });
  };
  if (in_pairs) {
    run.operator()<PairBackward>(
        TurnedTensor(*kernels.pairs, call.key, count_steps(plan, call.shape), threads));
  } else {
    run.operator()<WideBackward>();
  }

  const i64 key_tiles = plan.tiling.key_tiles;
  share_items(threads, sums.streams * key_tiles, [&] {
    return [&](i64 item) {
      finish_keys(call, backward, sums, item / key_tiles, item % key_tiles * kTileKeys);
    };
  });
  for (i64 i = 0; i < captured.count; ++i) captured.values[i] += exact[i].total();
}

}  // namespace foveate::cpu
