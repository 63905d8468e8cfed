#include "src/cpu/forward.h"

#include <algorithm>
#include <optional>

#include "src/cpu/parallel.h"
#include "src/cpu/planner.h"
#include "src/cpu/pooling.h"
#include "src/cpu/softmax_rows.h"
#include "src/cpu/tile_data.h"

namespace foveate::cpu {
namespace {

// Takes one tile of queries at a time through its keys.
class Worker {
 public:
  Worker(const VectorKernels& kernels, const Attention& call, const Plan& plan, int packed_heads)
      : kernels_(kernels),
        call_(call),
        plan_(plan),
        packed_heads_(packed_heads),
        mask_(kernels, call.mask, packed_heads > 1),
        score_(kernels, call.score, packed_heads > 1),
        query_(i64{kTileQueries} * call.head_size()),
        out_(i64{kTileQueries} * call.value_size()),
        widened_(i64{kTileKeys} * std::max(call.head_size(), call.value_size())) {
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
    begin({batch, head, packed_heads_, query_tile * kTileQueries, tiling.queries_in(query_tile),
           kernels_.lanes});
    for_each_tile(plan_, batch, head, packed_heads_, query_tile,
                  [&](int first_key, int keys, bool partial) { step(first_key, keys, partial); });
    for (int lane = 0; lane < rows_.count; ++lane) finish_row(lane);
    if (pooling_) pooling_->finish_task(rows_, softmax_);
  }

 private:
  void begin(const TileRows& rows) {
    rows_ = rows;
    mask_.move_to(rows_);
    score_.move_to(rows_);
    reset(softmax_);
    std::fill_n(out_.data(), call_.value_size() * rows.width, 0);
    read_lanes(call_.query, rows, query_.data());
    if (dropout_) dropout_->move_to(rows_);
  }

  void step(int first_key, int keys, bool partial) {
    const int width = rows_.width;
    kernels_.multiply({scores_.data(), nullptr, rows_of(call_.key, first_key, keys),
                       call_.head_size(), 1, query_.data(), keys, call_.head_size(), width});
    if (!call_.score.is_plain_score()) {
      score_.evaluate(first_key, keys, scores_.data(), scores_.data());
    }
    if (partial) mask_.evaluate(first_key, keys, nullptr, kept_.data());
    const int* kept = partial ? kept_.data() : nullptr;
    if (pooling_) pooling_->note(scores_.data(), kept, first_key, keys, width);
    kernels_.softmax(scores_.data(), kept, keys, width, call_.score.factor * kLog2E, softmax_);
    if (dropout_) {
      dropout_->evaluate(first_key, keys, nullptr, kept_.data());
      kernels_.zero_unless(scores_.data(), kept_.data(), keys * width);
    }
    kernels_.multiply({out_.data(), softmax_.rescale, rows_of(call_.value, first_key, keys), 1,
                       call_.value_size(), scores_.data(), call_.value_size(), keys, width});
  }

  const float* rows_of(const TensorView& tensor, int first, int count) const {
    return dense_rows(kernels_, tensor, rows_.batch, rows_.heads[0] / call_.heads_per_key_head(),
                      first, count, widened_.data());
  }

  void finish_row(int lane) {
    const int head = rows_.heads[lane], query = rows_.queries[lane];
    const FinishedRow finished = finish(softmax_, lane, call_.score.factor, call_.sinks, head);
    const AttentionResults& results = call_.results;
    const i64 row = (rows_.batch * call_.shape.heads + head) * call_.shape.queries + query;
    if (results.lse != nullptr) results.lse[row] = finished.lse;
    if (results.max_scores != nullptr) results.max_scores[row] = finished.largest;
    write_row(results.out, rows_.batch, head, query, &out_[lane], rows_.width,
              call_.kept_scale * finished.factor);
  }

  const VectorKernels& kernels_;
  const Attention& call_;
  const Plan& plan_;
  int packed_heads_;
  TileRows rows_;
  TileFunction mask_, score_;
  std::optional<TileFunction> dropout_;
  std::optional<Pooling> pooling_;
  SoftmaxState softmax_{};
  Buffer<float> query_, out_, widened_, scores_{kTileEntries};
  Buffer<int> kept_{kTileEntries};
};

}  // namespace

void run_forward(const VectorKernels& kernels, const Attention& call, int threads) {
  if (call.pools()) std::fill_n(call.results.block_maxima, call.count_blocks(), 0);
  const OwnedPlan plan = plan_for(kernels, call, threads);
  const int packed_heads = packable_heads(call, kTileQueries);
  const i64 tasks = call.shape.batches * call.shape.heads / packed_heads * plan.tiling.query_tiles;
  share_items(threads, tasks, [&] { return Worker(kernels, call, plan, packed_heads); });
}

}  // namespace foveate::cpu
