#include "src/cpu/backward.h"

#include <algorithm>
#include <optional>

#include "src/cpu/captured_sums.h"
#include "src/cpu/key_sums.h"
#include "src/cpu/parallel.h"
#include "src/cpu/planner.h"
#include "src/cpu/row_sums.h"
#include "src/cpu/tile_mask.h"

namespace foveate::cpu {
namespace {

// In pairs, the lanes are a summed axis too.
int lanes_for(const VectorKernels& kernels, const Attention& call) {
  return uses_pairs(kernels, call.query.dtype) ? kPairDepth : kernels.lanes;
}

template <class Products>
class BackwardWorker {
 public:
  BackwardWorker(const VectorKernels& kernels, const Attention& call, const Backward& backward,
                 const OwnedPlan& plan, const auto&... for_products)
      : kernels_(kernels),
        call_(call),
        backward_(backward),
        plan_(plan),
        mask_(kernels, call.mask, plan.bits, false),
        score_(kernels, backward.by_query.score, false),
        products_(kernels, call, backward, for_products...),
        output_(kernels, call.results.out, backward.d_out) {
    if (call.dropout) dropout_.emplace(kernels, *call.dropout, false);
  }

  void add_row_sums(int batch, int head, int query_tile) {
    begin(batch, head, query_tile);
    sum_doubtful_rows([&](int lane, RowSums sums) {
      RowSums& so_far = backward_.partial_keys.sums[first_row_ + lane];
      so_far = so_far.joined(sums, backward_.score_factor());
    });
  }

  void differentiate(const KeySums::Task& task, KeySums& key_sums, CapturedSums& captured) {
    begin(task.batch, task.head, task.query_tile);
    const auto set_terms = [&](int lane, RowSums sums) {
      terms_.set(
          lane, backward_.rows.terms(first_row_ + lane, task.head, sums, backward_.score_factor()));
    };
    if (const PartialKeys& given = backward_.partial_keys; given.has_sums()) {
      for (int lane = 0; lane < rows_.count; ++lane) {
        const RowSums sums = given.sums[first_row_ + lane];
        if (sums.weights != 0) set_terms(lane, sums);
      }
    } else {
      sum_doubtful_rows(set_terms);
    }
    int step = 0;
    for_each_step([&](KeyTile tile, bool partial) {
      weigh_and_differentiate(tile.first, tile.count, partial, captured);
      key_sums.in_turn(task, step++, tile.first, [&](KeyGradients to) {
        products_.accumulate(tile, weights_.data(), d_scores_.data(), to);
      });
    });
    products_.write(rows_, backward_.by_query.score.factor);
    captured.flush();
  }

 private:
  static constexpr int kGroups = kTileQueries / kVotingRows;

  void begin(int batch, int head, int query_tile) {
    rows_ = {batch,
             head,
             1,
             query_tile * kTileQueries,
             plan_.tiling.queries_in(query_tile),
             lanes_for(kernels_, call_)};
    first_row_ = (batch * call_.shape.heads + head) * call_.shape.queries + rows_.queries[0];
    mask_.move_to(rows_);
    score_.move_to(rows_);
    if (dropout_) dropout_->move_to(rows_);
    products_.begin(rows_);
    for (int lane = rows_.count; lane < rows_.width; ++lane) terms_.set(lane, {});
    bool votes[kGroups + 2];
    for (int group = 0; group < kGroups + 2; ++group) votes[group] = read_group(group - 1);
    for (int group = 0; group < kGroups; ++group) {
      doubtful_[group] = votes[group] || votes[group + 1] || votes[group + 2];
    }
  }

  // Returns its vote, and sets the terms of those rows that are the tile's.
  bool read_group(int group) {
    const int head = rows_.heads[0];
    const i64 first = rows_.queries[0] + i64{group} * kVotingRows,
              end = std::min(first + kVotingRows, call_.shape.queries);
    if (first < 0) return false;
    int alike = 0, voters = 0;
    bool far = false;
    for (i64 query = first; query < end; ++query) {
      const auto neighbour = static_cast<int>(neighbour_of(query, call_.shape.queries));
      const OutputSums output = output_.sums_of({rows_.batch, head, static_cast<int>(query), 1},
                                                {rows_.batch, head, neighbour, 1});
      const int lane = static_cast<int>(query - rows_.queries[0]);
      if (lane >= 0 && lane < rows_.count) {
        terms_.set(lane, backward_.rows.terms(first_row_ + lane, head, output.dot));
      }
      alike += int{output.is_like_neighbour(size_of(call_.query.dtype))};
      voters += int{output.size > 0};
      far |= is_far(backward_.rows.lse[first_row_ + lane]);
    }
    return far || are_mostly_alike(alike, voters);
  }

  // Calls `take(keys, partial)` with the products and masks of each step.
  template <class Take>
  void for_each_step(Take take) {
    const int head = rows_.heads[0];
    for_each_tile(plan_, rows_.batch, head, 1, rows_.queries[0] / kTileQueries,
                  [&](int first_key, int keys, bool partial) {
                    const KeyTile tile{rows_.batch, head / call_.heads_per_key_head(), first_key,
                                       keys};
                    products_.recompute(tile, weights_.data(), d_scores_.data());
                    if (partial) mask_.evaluate(first_key, keys, kept_.data());
                    if (dropout_) dropout_->evaluate(first_key, keys, nullptr, undropped_.data());
                    take(tile, partial);
                  });
  }

  template <class Take>
  void sum_doubtful_rows(Take take) {
    if (std::ranges::count(doubtful_, true) == 0) return;
    row_sums_.clear();
    for_each_step([&](KeyTile tile, bool partial) {
      if (!backward_.plain_score) {
        const int whole_score = backward_.by_query.score.program->results[0];
        score_.each_strip(tile.first, tile.count, weights_.data(),
                          [&](const Routine& strip, int start, int count) {
                            std::copy_n(strip.values<float>(whole_score), count, &weights_[start]);
                          });
      }
      if (dropout_) {
        kernels_.zero_unless(d_scores_.data(), undropped_.data(), tile.count * rows_.width);
      }
      row_sums_.add(kernels_, weights_.data(), d_scores_.data(), partial ? kept_.data() : nullptr,
                    tile.count, rows_.width, backward_.score_factor());
    });
    for (int lane = 0; lane < rows_.count; ++lane) {
      if (doubtful_[lane / kVotingRows]) take(lane, row_sums_.of(lane, call_.kept_scale));
    }
  }

  void weigh_and_differentiate(int first_key, int keys, bool partial, CapturedSums& captured) {
    const auto weigh = [&](const float* scores, float factor, int start, int count) {
      kernels_.weigh({scores, &weights_[start], &d_scores_[start],
                      partial ? &kept_[start] : nullptr, dropout_ ? &undropped_[start] : nullptr,
                      terms_.shift, terms_.lse, terms_.delta, factor, call_.kept_scale,
                      count / rows_.width, rows_.width});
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
                              captured.add(offsets[i], gradients[i] * amounts[i]);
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
  TileRows rows_;
  i64 first_row_ = 0;
  TileMask mask_;
  TileFunction score_;
  Products products_;
  std::optional<TileFunction> dropout_;
  OutputReader output_;
  LaneTerms terms_{};
  LaneRowSums row_sums_;
  bool doubtful_[kGroups] = {};
  Buffer<float> weights_{kTileEntries}, d_scores_{kTileEntries};
  Buffer<int> kept_{kTileEntries}, undropped_{kTileEntries};
};

template <class MakeWorker>
void add_row_sums(const Attention& call, const Plan& plan, int threads, MakeWorker make_worker) {
  const i64 tiles = plan.tiling.query_tiles, heads = call.shape.heads;
  share_items(threads, call.shape.batches * heads * tiles, [&] {
    return [&, worker = make_worker()](i64 item) mutable {
      worker.add_row_sums(static_cast<int>(item / tiles / heads),
                          static_cast<int>(item / tiles % heads), static_cast<int>(item % tiles));
    };
  });
}

template <class MakeWorker>
void differentiate(const Backward& backward, KeySums key_sums, int threads,
                   MakeWorker make_worker) {
  std::vector<ExactSum> exact(backward.captured_count);
  const SharedSums captured{backward.d_captured, exact.data(), backward.captured_count};
  std::fill_n(captured.values, captured.count, 0);
  share_items(threads, key_sums.count_tasks(), [&] {
    return [&, worker = make_worker(), own = CapturedSums(captured),
            task = KeySums::Task{}](i64) mutable {
      key_sums.draw(task);
      worker.differentiate(task, key_sums, own);
    };
  });
  key_sums.write_gradients(threads);
  for (i64 i = 0; i < captured.count; ++i) captured.values[i] += exact[i].total();
}

}  // namespace

void run_backward(const VectorKernels& kernels, const Attention& call, const Backward& backward,
                  int threads) {
  const OwnedPlan plan = plan_for(kernels, call, threads);
  const auto run = [&]<class Products>(const auto&... for_products) {
    const auto make_worker = [&] {
      return BackwardWorker<Products>(kernels, call, backward, plan, for_products...);
    };
    if (backward.partial_keys.adds) return add_row_sums(call, plan, threads, make_worker);
    differentiate(backward, {call, backward, plan, lanes_for(kernels, call)}, threads, make_worker);
  };
  if (uses_pairs(kernels, call.query.dtype)) {
    run.operator()<PairBackward>(
        TurnedTensor(*kernels.pairs, call.key, count_steps(plan, call.shape), threads));
  } else {
    run.operator()<WideBackward>();
  }
}

}  // namespace foveate::cpu
