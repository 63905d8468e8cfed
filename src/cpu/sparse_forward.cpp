#include <vector>

#include "src/cpu/gather_products.h"
#include "src/cpu/parallel.h"
#include "src/cpu/softmax_rows.h"
#include "src/cpu/sparse.h"

namespace foveate::cpu {
namespace {

template <class Products>
class Attender {
 public:
  Attender(const VectorKernels& kernels, const Gather& call, const SparseResults& results)
      : call_(call),
        results_(results),
        task_(kernels, call, results),
        softmax_(ceil_div(call.heads_per_group(), kTileQueries)) {}

  void operator()(i64 task) {
    task_.start(task);
    for (SoftmaxState& state : softmax_) reset(state);
    while (task_.next_tile()) task_.for_each_block([&](HeadBlock block) { step(block); });
    task_.for_each_block([&](HeadBlock block) { finish_rows(block); });
  }

 private:
  void step(HeadBlock block) {
    task_.multiply(block, scores_.data());
    for (int i = 0; call_.scale <= 0 && i < task_.count * block.width; ++i) {
      scores_[i] *= call_.scale;
    }
    task_.absorb(block, scores_.data(), call_.softmax_factor() * kLog2E,
                 softmax_[block.first / kTileQueries]);
  }

  void finish_rows(HeadBlock block) {
    float factors[kTileQueries];
    for (int lane = 0; lane < block.heads; ++lane) {
      const i64 row = task_.statistic_of(block.first + lane);
      const FinishedRow finished =
          finish(softmax_[block.first / kTileQueries], lane, call_.softmax_factor(), call_.sinks,
                 task_.first_head + block.first + lane);
      results_.lse[row] = finished.lse;
      if (results_.max_scores != nullptr) results_.max_scores[row] = finished.largest;
      factors[lane] = finished.factor;
    }
    if (results_.out != nullptr) task_.write(block, factors);
  }

  const Gather& call_;
  const SparseResults& results_;
  Products task_;
  std::vector<SoftmaxState> softmax_;
  Buffer<float> scores_{kTileEntries};
};

// The mean of the attention weights is the same sum as the indexer's, with equal weights.
class HeadSummer {
 public:
  HeadSummer(const VectorKernels& kernels, const Gather& call, GatherJob job, const float* per_row,
             float* per_slot)
      : kernels_(kernels),
        call_(call),
        of_weights_(job == GatherJob::kSumWeights),
        per_row_(per_row),
        per_slot_(per_slot),
        keys_(kernels, call),
        weights_(lanes_for_heads(heads())),
        lse_(lanes_for_heads(heads())) {
    if (of_weights_) std::fill_n(weights_.data(), heads(), 1.F / static_cast<float>(heads()));
  }

  void operator()(i64 task) {
    keys_.begin(task);
    std::copy_n(per_row_ + keys_.first_row, heads(), (of_weights_ ? lse_ : weights_).data());
    while (keys_.next_tile()) {
      float sums[kTileKeys] = {};
      keys_.for_each_block([&](HeadBlock block) {
        keys_.multiply(block, products_.data());
        if (of_weights_) {
          kernels_.weigh({products_.data(), products_.data(), nullptr, nullptr, nullptr, nullptr,
                          &lse_[block.first], nullptr, call_.scale, 1, keys_.count, block.width});
        }
        kernels_.sum_rectified(products_.data(), call_.index_floor, &weights_[block.first],
                               keys_.count, block.width, sums);
      });
      for (int i = 0; i < keys_.count; ++i) {
        per_slot_[task * call_.selection.slots + keys_.slots[i]] = sums[i];
      }
    }
  }

 private:
  int heads() const { return call_.heads_per_group(); }

  const VectorKernels& kernels_;
  const Gather& call_;
  bool of_weights_;
  const float* per_row_;
  float* per_slot_;
  GatheredKeys keys_;
  Buffer<float> weights_, lse_, products_{kTileEntries};
};

}  // namespace

void run_attend(Team team, const Gather& call, const SparseResults& results) {
  const auto run = [&]<class Products>() {
    share_items(team.threads, call.queries() * call.groups,
                [&] { return Attender<Products>(team.kernels, call, results); });
  };
  // An FP8 cache may hold subnormals, which the pair kernels would take for zeros.
  uses_pairs(team.kernels, call.q.dtype) && call.format == RowFormat::kPlain
      ? run.operator()<PairGather>()
      : run.operator()<WideGather>();
}

void run_sum_heads(Team team, const Gather& call, GatherJob job, const float* per_row,
                   float* per_slot) {
  share_items(team.threads, call.queries(),
              [&] { return HeadSummer(team.kernels, call, job, per_row, per_slot); });
}

}  // namespace foveate::cpu
