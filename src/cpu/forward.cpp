#include "src/cpu/forward.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "src/cpu/parallel.h"
#include "src/cpu/planner.h"
#include "src/cpu/tile_function.h"
#include "src/plan/tiling.h"

namespace foveate::cpu {
namespace {

template <class T>
T* row_of(const TensorView& tensor, i64 batch, i64 head, i64 row) {
  const i64 offset = batch * tensor.strides[0] + head * tensor.strides[1] + row * tensor.strides[2];
  return reinterpret_cast<T*>(static_cast<std::byte*>(tensor.data) +
                              offset * size_of(tensor.dtype));
}

// Takes one tile of queries at a time through its keys.
class Worker {
 public:
  Worker(const VectorKernels& kernels, const Attention& call, const Plan& plan, int packed_heads)
      : kernels_(kernels),
        call_(call),
        plan_(plan),
        packed_heads_(packed_heads),
        modifies_scores_(call.score.program->graph[call.score.program->result].op != Op::kScore),
        mask_(kernels, call.mask, packed_heads > 1),
        score_(kernels, call.score, packed_heads > 1),
        query_(i64{kTileQueries} * call.head_size()),
        out_(i64{kTileQueries} * call.value_size()),
        widened_(i64{kTileKeys} * std::max(call.head_size(), call.value_size())) {}

  // Later queries first: under most masks they have the most keys.
  void operator()(i64 task) {
    const Tiling& tiling = plan_.tiling;
    const int query_tile = tiling.query_tiles - 1 - static_cast<int>(task % tiling.query_tiles);
    const i64 stream = task / tiling.query_tiles * packed_heads_;
    const int batch = static_cast<int>(stream / call_.shape.heads),
              head = static_cast<int>(stream % call_.shape.heads);
    begin({batch, head, packed_heads_, query_tile * kTileQueries, tiling.queries_in(query_tile),
           kernels_.lanes});
    for (int index = 0; index < tiling.words_per_row(); ++index) {
      const TileWord word = plan_.word(batch, head, packed_heads_, query_tile, index);
      for (u32 kept = word.kept; kept != 0; kept &= kept - 1) {
        const int bit = std::countr_zero(kept), tile = index * kTilesPerWord + bit;
        step(tile * kTileKeys, tiling.keys_in(tile), (word.full >> bit & 1) == 0);
      }
    }
    for (int lane = 0; lane < rows_.count; ++lane) finish_row(lane);
  }

 private:
  void begin(const TileRows& rows) {
    rows_ = rows;
    mask_.move_to(rows_);
    score_.move_to(rows_);
    std::ranges::fill(softmax_.maximum, kLowestFloat);
    std::ranges::fill(softmax_.sum, 0);
    std::fill_n(out_.data(), call_.value_size() * rows.width, 0);
    with_float_type(call_.query.dtype, [&]<class Stored>() {
      for (int lane = 0; lane < rows.width; ++lane) {
        const Stored* from =
            row_of<Stored>(call_.query, rows.batch, rows.heads[lane], rows.queries[lane]);
        for (int i = 0; i < call_.head_size(); ++i) {
          query_[i * rows.width + lane] = decode(from[i * call_.query.strides[3]]);
        }
      }
    });
  }

  void step(int first_key, int keys, bool partial) {
    const int width = rows_.width;
    kernels_.multiply({scores_.data(), nullptr, dense_rows(call_.key, first_key, keys),
                       call_.head_size(), 1, query_.data(), keys, call_.head_size(), width});
    if (modifies_scores_) score_.evaluate(first_key, keys, scores_.data(), scores_.data());
    if (partial) mask_.evaluate(first_key, keys, nullptr, kept_.data());
    kernels_.softmax(scores_.data(), partial ? kept_.data() : nullptr, keys, width,
                     call_.score.factor * kLog2E, softmax_);
    kernels_.multiply({out_.data(), softmax_.rescale, dense_rows(call_.value, first_key, keys), 1,
                       call_.value_size(), scores_.data(), call_.value_size(), keys, width});
  }

  // Rows that lie apart are copied too: at a large stride they would evict each other.
  const float* dense_rows(const TensorView& tensor, int first, int count) {
    const auto* from =
        row_of<float>(tensor, rows_.batch, rows_.heads[0] / call_.heads_per_key_head(), first);
    const int columns = static_cast<int>(tensor.sizes[3]);
    if (tensor.dtype == DType::kFloat32 && tensor.strides[3] == 1 && tensor.strides[2] == columns) {
      return from;
    }
    kernels_.widen(widened_.data(), from, tensor.dtype, count, columns, tensor.strides[2],
                   tensor.strides[3]);
    return widened_.data();
  }

  float sink_of(int head) const {
    return with_float_type(call_.sinks->dtype, [&]<class Stored>() {
      return decode(static_cast<const Stored*>(call_.sinks->data)[head * call_.sinks->strides[0]]);
    });
  }

  void finish_row(int lane) {
    const int head = rows_.heads[lane], query = rows_.queries[lane];
    const float sum = softmax_.sum[lane];
    const float largest = sum == 0 ? -infinity() : softmax_.maximum[lane] * call_.score.factor;
    const AttentionResults& results = call_.results;
    const i64 row = (rows_.batch * call_.shape.heads + head) * call_.shape.queries + query;
    if (results.lse != nullptr) results.lse[row] = largest + std::log(sum);
    if (results.max_scores != nullptr) results.max_scores[row] = largest;
    const float total = call_.sinks == nullptr ? sum : sum + std::exp(sink_of(head) - largest);
    const float factor = sum == 0 ? 0 : 1 / total;
    with_float_type(results.out.dtype, [&]<class Stored>() {
      auto* to = row_of<Stored>(results.out, rows_.batch, head, query);
      for (int i = 0; i < call_.value_size(); ++i) {
        to[i] = encode<Stored>(out_[i * rows_.width + lane] * factor);
      }
    });
  }

  const VectorKernels& kernels_;
  const Attention& call_;
  const Plan& plan_;
  int packed_heads_;
  bool modifies_scores_;
  TileRows rows_;
  TileFunction mask_, score_;
  SoftmaxState softmax_{};
  Buffer<float> query_, out_, widened_, scores_{i64{kTileKeys} * kTileQueries};
  Buffer<int> kept_{i64{kTileKeys} * kTileQueries};
};

}  // namespace

void run_forward(const VectorKernels& kernels, const Attention& call, int threads) {
  Plan plan{shared_tiling(call.mask, call.shape, kTileQueries, kTileKeys)};
  std::vector<TileWord> words;
  if (call.masked) {
    words = classify(kernels, call.mask, plan.tiling, threads);
    plan.words = words.data();
  }
  const int packed_heads = packable_heads(call, kTileQueries);
  const i64 tasks = call.shape.batches * call.shape.heads / packed_heads * plan.tiling.query_tiles;
  share_items(threads, tasks, [&] { return Worker(kernels, call, plan, packed_heads); });
}

}  // namespace foveate::cpu
