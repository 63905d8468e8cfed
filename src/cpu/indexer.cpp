#include <cstring>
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

  // `scores` starts at block 0.
  void select(const float* scores, const Contest& contest, int width, int* list) {
    const KeySpan span = contest.contested;
    const int length = span.size(), k = contest.places;
    int* chosen = list + contest.first.size();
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
    contest.complete(list, width, count, 0, 1);
  }

 private:
  const VectorKernels& kernels_;
  std::vector<u32> ranks_, partitioned_;
};

// Scores a few queries of one group together, so that each tile of keys is widened once for all of
// them. Queries with few heads are bundled, to fill the lanes.
class Indexer {
 public:
  static int most_bundled(int heads) { return heads < kTileQueries / 4 ? kTileQueries / heads : 1; }

  Indexer(const VectorKernels& kernels, const Indexing& call, int tile_queries)
      : kernels_(kernels),
        call_(call),
        heads_(call.heads()),
        columns_(static_cast<int>(call.q.sizes[3])),
        bundled_(std::min(tile_queries, most_bundled(heads_))),
        row_bytes_(columns_ * size_of(call.q.dtype)),
        query_rows_(i64{bundled_} * heads_ * row_bytes_),
        rows_(i64{kTileKeys} * columns_),
        selector_(kernels) {
    const int lanes = bundled_ * heads_;
    const i64 blocks = ceil_div<i64>(call.candidates.horizon.keys, call.rule.block_size);
    for (int i = 0; i < tile_queries; ++i) {
      lists_.push_back({Buffer<float>(blocks), {}});
      if (i % bundled_ != 0) continue;
      bundles_.push_back(
          {HeadLanes(kernels, lanes, columns_), lanes_for_heads(lanes), lanes_for_heads(lanes)});
    }
  }

  // Later queries first: they have the most keys.
  void operator()(i64 task) {
    const i64 length = call_.q.sizes[1], tile = std::ssize(lists_), tiles = ceil_div(length, tile);
    const i64 stream = task / tiles;
    first_ = {static_cast<int>(stream / call_.groups), static_cast<int>(stream % call_.groups),
              static_cast<int>((tiles - 1 - task % tiles) * tile)};
    count_ = static_cast<int>(std::min(tile, length - first_.query));
    KeySpan all{call_.candidates.horizon.keys, 0};
    for (int i = 0; i < count_; ++i) {
      const KeySpan span = lists_[i].span = call_.candidates.of(first_.batch, first_.query + i);
      call_.candidates.check_pages(call_.pages, first_.batch, first_.query + i, 0, 1, call_.alarm);
      if (span.size() > 0) all = {std::min(all.begin, span.begin), std::max(all.end, span.end)};
      if (i % bundled_ == 0) load_bundle(i);
    }
    for (int begin = all.begin, keys = 0; begin < all.end; begin += keys) {
      keys = std::min(kTileKeys, all.end - begin);
      widen(begin, keys);
      for (int i = 0; i < count_; i += bundled_) score_bundle(i, {begin, begin + keys});
    }
    const int width = call_.rule.width();
    for (int i = 0; i < count_; ++i) {
      int* list = call_.chosen + (stream * length + first_.query + i) * width;
      selector_.select(lists_[i].scores.data(),
                       call_.candidates.contest(first_.batch, first_.query + i, call_.rule), width,
                       list);
      for (int entry = 0; call_.as_slots && entry < width && list[entry] >= 0; ++entry) {
        list[entry] = call_.pages.slot(first_.batch, list[entry]);
      }
    }
  }

 private:
  struct Bundle {
    HeadLanes heads;
    Buffer<float> weights, lse;
  };
  struct List {
    Buffer<float> scores;  // Of blocks.
    KeySpan span;
  };

  bool is_softmax() const { return call_.activation == IndexActivation::kSoftmax; }

  // The last query stands in for those that are missing.
  void load_bundle(int first_list) {
    Bundle& to = bundles_[first_list / bundled_];
    const auto& [data, strides] = call_.per_head;
    const int lanes = bundled_ * heads_;
    for (int lane = 0; lane < lanes; ++lane) {
      const int query = first_.query + std::min(first_list + lane / heads_, count_ - 1),
                head = first_.group * heads_ + lane % heads_;
      std::memcpy(&query_rows_[lane * row_bytes_], row_of<void>(call_.q, first_.batch, query, head),
                  row_bytes_);
      to.weights[lane] = 1;
      if (data == nullptr) continue;
      (is_softmax() ? to.lse : to.weights)[lane] =
          data[first_.batch * strides[0] + query * strides[1] + head * strides[2]];
    }
    to.heads.read(dense_view(query_rows_.data(), call_.q.dtype, kCpu, {1, 1, lanes, columns_}), 0,
                  0, 0);
  }

  void widen(int first, int keys) {
    const TensorView& k = call_.k;
    const auto& [scales, strides] = call_.scales;
    const i64 group = first_.group % k.sizes[0];
    for (int i = 0; i < keys; ++i) {
      const auto [page, row] = call_.pages.place(first_.batch, first + i);
      if (page < 0) continue;  // It lies between the queries' ranges, or has been reported.
      kernels_.widen(&rows_[i * columns_], row_of<void>(k, group, page, row), k.dtype, 1, columns_,
                     0, 1);
      scales_[i] =
          scales == nullptr ? 1 : scales[page * strides[0] + row * strides[1] + group * strides[2]];
    }
  }

  void score_bundle(int first_list, KeySpan tile) {
    const Bundle& bundle = bundles_[first_list / bundled_];
    const int lists = std::min(bundled_, count_ - first_list), keys = tile.size();
    const auto is_in_tile = [&](const List& list) {
      return list.span.begin < tile.end && list.span.end > tile.begin;
    };
    if (std::ranges::none_of(std::span(lists_).subspan(first_list, lists), is_in_tile)) return;
    std::fill_n(sums_.data(), lists * kTileKeys, 0);
    for_each_block(kernels_, bundled_ * heads_, [&](HeadBlock block) {
      bundle.heads.multiply(block, rows_.data(), columns_, keys, products_.data());
      if (is_softmax()) {
        kernels_.weigh({products_.data(), products_.data(), nullptr, nullptr, nullptr, nullptr,
                        &bundle.lse[block.first], nullptr, call_.softmax_scale, 1, keys,
                        block.width});
      }
      add_heads(block, &bundle.weights[block.first], lists, keys);
    });
    for (int i = 0; i < lists; ++i) pool(lists_[first_list + i], &sums_[i * kTileKeys], tile);
  }

  void add_heads(HeadBlock block, const float* weights, int lists, int keys) {
    const float floor = call_.activation == IndexActivation::kLinear ? -infinity() : 0;
    if (bundled_ == 1) {
      return kernels_.sum_rectified(products_.data(), floor, weights, keys, block.width,
                                    sums_.data());
    }
    for (int lane = 0; lane < std::min(block.heads, lists * heads_); ++lane) {
      float* sums = &sums_[(block.first + lane) / heads_ * kTileKeys];
      for (int key = 0; key < keys; ++key) {
        sums[key] += weights[lane] * std::max(products_[key * block.width + lane], floor);
      }
    }
  }

  void pool(List& list, const float* sums, KeySpan tile) const {
    const int size = call_.rule.block_size, begin = std::max(tile.begin, list.span.begin);
    int block = begin / size, within = begin % size;
    for (int key = begin; key < std::min(tile.end, list.span.end); ++key) {
      const float score = sums[key - tile.begin] * scales_[key - tile.begin];
      float& to = list.scores[block];
      to = within == 0 || key == list.span.begin ? score : call_.pooling.join(to, score);
      if (++within == size) within = 0, ++block;
    }
  }

  const VectorKernels& kernels_;
  const Indexing& call_;
  int heads_, columns_, bundled_, row_bytes_;
  ListPlace first_{};
  int count_ = 0;  // Of the task's lists.
  std::vector<Bundle> bundles_;
  std::vector<List> lists_;
  Buffer<u8> query_rows_;
  Buffer<float> rows_, products_{kTileEntries}, sums_{kTileEntries};
  float scales_[kTileKeys] = {};
  Selector selector_;
};

}  // namespace

void run_indexer(Team team, const Indexing& call) {
  const i64 streams = call.q.sizes[0] * call.groups, queries = call.q.sizes[1];
  const int most_together = std::max(4, Indexer::most_bundled(call.heads()));
  const i64 tile = std::clamp<i64>(std::min(queries, streams * queries / std::max(team.threads, 1)),
                                   1, most_together);
  share_items(team.threads, streams * ceil_div(queries, tile),
              [&] { return Indexer(team.kernels, call, static_cast<int>(tile)); });
}

void run_select(Team team, const SelectParams& params) {
  share_items(team.threads, params.scores.tiles, [&] {
    return [&, selector = Selector(team.kernels)](i64 row) mutable {
      const int query = static_cast<int>(row), width = params.rule.width();
      selector.select(params.scores.row(query, 0), params.candidates.contest(0, query, params.rule),
                      width, params.chosen + row * width);
    };
  });
}

}  // namespace foveate::cpu
