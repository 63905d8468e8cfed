#include "src/cpu/forward.h"

#include <algorithm>
#include <memory>
#include <optional>

#include "src/cpu/forward_products.h"
#include "src/cpu/page_tiles.h"
#include "src/cpu/parallel.h"
#include "src/cpu/planner.h"
#include "src/cpu/pooling.h"
#include "src/cpu/softmax_rows.h"
#include "src/cpu/tangent_products.h"
#include "src/cpu/tile_mask.h"

namespace foveate::cpu {
namespace {

// Takes one tile of queries at a time through its keys.
template <class Products>
class ForwardWorker {
 public:
  ForwardWorker(const VectorKernels& kernels, const Attention& call, const OwnedPlan& plan,
                int packed_heads, const std::shared_ptr<PageTiles>& pages,
                const auto&... for_products)
      : kernels_(kernels),
        call_(call),
        plan_(plan),
        packed_heads_(packed_heads),
        mask_(kernels, call.mask, plan.bits, packed_heads > 1),
        score_(kernels, call.score, packed_heads > 1),
        pages_(pages),
        products_(kernels, pages ? pages->call() : call, for_products...) {
    if (call.dropout) dropout_.emplace(kernels, *call.dropout, packed_heads > 1);
    if (call.pools()) pooling_.emplace(kernels, call);
  }

  // Later queries first: under most masks they have the most keys.
  void operator()(i64 task) {
    const Tiling& tiling = plan_.tiling;
    const int query_tile = tiling.query_tiles - 1 - static_cast<int>(task % tiling.query_tiles);
    const i64 stream = task / tiling.query_tiles * packed_heads_;
    const int batch = static_cast<int>(stream / call_.shape.heads),
              head = static_cast<int>(stream % call_.shape.heads);
    segment_ = call_.varlen ? call_.varlen->segments[batch]
                            : Segment{batch, 0, tiling.queries, 0, tiling.keys};
    const int first_query = query_tile * kTileQueries;
    if (first_query >= segment_.queries) return;
    begin({batch, head, packed_heads_, first_query,
           std::min(kTileQueries, segment_.queries - first_query), kernels_.lanes});
    for_each_tile(plan_, batch, head, packed_heads_, query_tile,
                  [&](int first_key, int keys, bool partial) {
                    step(first_key, std::min(keys, segment_.keys - first_key), partial);
                  });
    products_.end();
    for (int lane = 0; lane < rows_.count; ++lane) finish_row(lane);
    if (pooling_) pooling_->finish_task(rows_, softmax_);
  }

 private:
  static constexpr bool kTangents = std::is_same_v<Products, TangentForward>;

  void begin(const TileRows& rows) {
    rows_ = in_tensors_ = rows;
    in_tensors_.batch = segment_.request;
    for (int lane = 0; lane < rows.width; ++lane) in_tensors_.queries[lane] += segment_.first_row;
    mask_.move_to(rows_);
    score_.move_to(rows_);
    reset(softmax_);
    products_.begin(in_tensors_);
    if (dropout_) dropout_->move_to(rows_);
  }

  void step(int first_key, int keys, bool partial) {
    KeyTile tile{segment_.request, rows_.heads[0] / call_.heads_per_key_head(), first_key, keys};
    if (partial) mask_.evaluate(first_key, keys, kept_.data());
    const int* kept = partial ? kept_.data() : nullptr;
    if (pages_) tile = pages_->fetch(tile, segment_.keys, kept, rows_.width);
    products_.score(tile, scores_.data());
    if constexpr (kTangents) {
      products_.modify(score_, tile, scores_.data());
    } else if (!call_.score.is_plain_score()) {
      score_.evaluate(first_key, keys, scores_.data(), scores_.data());
    }
    if (pooling_) pooling_->note(scores_.data(), kept, first_key, keys, rows_.width);
    if (dropout_) dropout_->evaluate(first_key, keys, nullptr, undropped_.data());
    products_.absorb(tile, scores_.data(), kept, dropout_ ? undropped_.data() : nullptr, softmax_);
  }

  void finish_row(int lane) {
    const int head = rows_.heads[lane], query = rows_.queries[lane];
    const FinishedRow finished = finish(softmax_, lane, call_.score.factor, call_.sinks, head);
    const AttentionResults& results = call_.results;
    const i64 row = (rows_.batch * call_.shape.heads + head) * call_.shape.queries + query;
    if (results.lse != nullptr) {
      results.lse[call_.varlen
                      ? call_.varlen->lse_index(segment_.request, head, in_tensors_.queries[lane])
                      : row] = finished.lse;
    }
    if (results.max_scores != nullptr) results.max_scores[row] = finished.largest;
    if constexpr (kTangents) products_.finish(lane, head, row, finished.lse);
    products_.write(in_tensors_, lane,
                    call_.kept_scale * call_.paged_keys.value_scale.of(head) * finished.factor);
  }

  const VectorKernels& kernels_;
  const Attention& call_;
  const Plan& plan_;
  int packed_heads_;
  Segment segment_{};
  TileRows rows_, in_tensors_;  // As the functions see them, and where they lie.
  TileMask mask_;
  TileFunction score_;
  std::shared_ptr<PageTiles> pages_;
  Products products_;
  std::optional<TileFunction> dropout_;
  std::optional<Pooling> pooling_;
  SoftmaxState softmax_{};
  Buffer<float> scores_{kTileEntries};
  Buffer<int> kept_{kTileEntries}, undropped_{kTileEntries};
};

}  // namespace

void run_forward(const VectorKernels& kernels, const Attention& call, int threads) {
  if (call.pools()) std::fill_n(call.results.block_maxima, call.count_blocks(), 0);
  const OwnedPlan plan = plan_for(kernels, call, threads);
  const int packed_heads = packable_heads(call.problem(), kTileQueries);
  const i64 tasks = call.shape.batches * call.shape.heads / packed_heads * plan.tiling.query_tiles;
  const auto own_pages = [&] {
    return call.paged() ? std::make_shared<PageTiles>(kernels, call) : nullptr;
  };
  if (call.tangents != nullptr) {
    return share_items(threads, tasks, [&] {
      return ForwardWorker<TangentForward>(kernels, call, plan, packed_heads, nullptr);
    });
  }
  if (!uses_pairs(kernels, call.query.dtype)) {
    return share_items(threads, tasks, [&] {
      return ForwardWorker<WideForward>(kernels, call, plan, packed_heads, own_pages());
    });
  }
  const TurnedTensor values(*kernels.pairs, call.value,
                            call.paged() ? 0 : count_steps(plan, call.shape) / packed_heads,
                            threads);
  share_items(threads, tasks, [&] {
    const auto pages = own_pages();
    return ForwardWorker<PairForward>(kernels, call, plan, packed_heads, pages,
                                      pages ? *pages->turned_values() : values);
  });
}

}  // namespace foveate::cpu
