#include <functional>
#include <vector>

#include "src/cpu/gathered_keys.h"
#include "src/cpu/parallel.h"
#include "src/cpu/sparse.h"

namespace foveate::cpu {
namespace {

class Selector {
 public:
  explicit Selector(const VectorKernels& kernels) : kernels_(kernels) {}

  // `scores` starts at key 0. Returns how many it chose, before the padding.
  int select(const float* scores, KeySpan span, int k, int* chosen) {
    const int length = span.end - span.begin;
    ranks_.resize(length);
    kernels_.rank(ranks_.data(), scores + span.begin, length);
    u32 threshold = 0;
    i64 ties = 0;
    if (length > k) {
      partitioned_ = ranks_;
      const auto last = partitioned_.begin() + (k - 1);
      std::ranges::nth_element(partitioned_, last, std::greater{});
      threshold = *last;
      ties = std::count(partitioned_.begin(), last + 1, threshold);
    }
    int count = 0;
    for (int i = 0; i < length; ++i) {
      if (ranks_[i] > threshold || (ranks_[i] == threshold && ties-- > 0)) {
        chosen[count++] = span.begin + i;
      }
    }
    std::fill(chosen + count, chosen + k, -1);
    return count;
  }

 private:
  const VectorKernels& kernels_;
  std::vector<u32> ranks_, partitioned_;
};

// Scores a few queries together, so that each tile of keys is widened once for all of them.
class Indexer {
 public:
  Indexer(const VectorKernels& kernels, const Indexing& call, int tile_queries)
      : kernels_(kernels),
        call_(call),
        heads_(static_cast<int>(call.q.sizes[2])),
        columns_(static_cast<int>(call.q.sizes[3])),
        rows_(i64{kTileKeys} * columns_),
        selector_(kernels) {
    queries_.reserve(tile_queries);
    for (int i = 0; i < tile_queries; ++i) {
      queries_.push_back({HeadLanes(kernels, heads_, columns_),
                          lanes_for_heads(heads_),
                          Buffer<float>(call.candidates.horizon.keys),
                          {}});
    }
  }

  // Later queries first: they have the most keys.
  void operator()(i64 task) {
    const i64 length = call_.q.sizes[1], tile = std::ssize(queries_),
              tiles = ceil_div(length, tile);
    const int batch = static_cast<int>(task / tiles),
              first = static_cast<int>((tiles - 1 - task % tiles) * tile);
    const auto queries = std::span(queries_).first(std::min(tile, length - first));
    KeySpan all{call_.candidates.horizon.keys, 0};
    for (int query = first; Query& own : queries) {
      load(own, batch, query++);
      if (own.span.begin < own.span.end) {
        all = {std::min(all.begin, own.span.begin), std::max(all.end, own.span.end)};
      }
    }
    for (int begin = all.begin, keys = 0; begin < all.end; begin += keys) {
      keys = std::min(kTileKeys, all.end - begin);
      widen(batch, begin, keys);
      for (Query& own : queries) score(own, begin, keys);
    }
    for (i64 row = batch * length + first; const Query& own : queries) {
      int* chosen = call_.chosen + row++ * call_.topk;
      const int count = selector_.select(own.scores.data(), own.span, call_.topk, chosen);
      for (int i = 0; call_.as_slots && i < count; ++i) {
        chosen[i] = call_.pages.slot(batch, chosen[i]);
      }
    }
  }

 private:
  struct Query {
    HeadLanes heads;
    Buffer<float> weights, scores;
    KeySpan span;
  };

  void load(Query& to, int batch, int query) const {
    to.heads.read(call_.q, batch, query, 0);
    const auto& [data, strides] = call_.weights;
    for (int head = 0; head < heads_; ++head) {
      to.weights[head] = data[batch * strides[0] + query * strides[1] + head * strides[2]];
    }
    to.span = call_.candidates.of(batch, query);
    call_.candidates.check_pages(call_.pages, batch, query, 0, 1, call_.alarm);
  }

  void widen(int batch, int first, int keys) {
    const TensorView& k = call_.k;
    const auto& [scales, strides] = call_.scales;
    for (int i = 0; i < keys; ++i) {
      const auto [page, row] = call_.pages.place(batch, first + i);
      if (page < 0) continue;  // It lies between the queries' ranges, or has been reported.
      kernels_.widen(&rows_[i * columns_], row_of<void>(k, page, row, 0), k.dtype, 1, columns_, 0,
                     1);
      scales_[i] = scales == nullptr ? 1 : scales[page * strides[0] + row * strides[1]];
    }
  }

  void score(Query& query, int first, int keys) {
    const int begin = std::max(first, query.span.begin),
              count = std::min(first + keys, query.span.end) - begin;
    if (count <= 0) return;
    float sums[kTileKeys] = {};
    for_each_block(kernels_, heads_, [&](HeadBlock block) {
      query.heads.multiply(block, &rows_[(begin - first) * columns_], columns_, count,
                           products_.data());
      kernels_.sum_rectified(products_.data(), &query.weights[block.first], count, block.width,
                             sums);
    });
    for (int i = 0; i < count; ++i) query.scores[begin + i] = sums[i] * scales_[begin - first + i];
  }

  const VectorKernels& kernels_;
  const Indexing& call_;
  int heads_, columns_;
  std::vector<Query> queries_;
  Buffer<float> rows_, products_{kTileEntries};
  float scales_[kTileKeys] = {};
  Selector selector_;
};

}  // namespace

void run_indexer(Team team, const Indexing& call) {
  constexpr i64 kMostTogether = 4;
  const i64 batches = call.q.sizes[0], queries = call.q.sizes[1];
  const i64 tile = std::clamp<i64>(std::min(queries, batches * queries / std::max(team.threads, 1)),
                                   1, kMostTogether);
  share_items(team.threads, batches * ceil_div(queries, tile),
              [&] { return Indexer(team.kernels, call, static_cast<int>(tile)); });
}

void run_select(Team team, const SelectParams& params) {
  share_items(team.threads, params.scores.tiles, [&] {
    return [&, selector = Selector(team.kernels)](i64 row) mutable {
      const int query = static_cast<int>(row);
      selector.select(params.scores.row(query, 0), params.candidates.of(0, query), params.k,
                      params.chosen + row * params.k);
    };
  });
}

}  // namespace foveate::cpu
