#include <vector>

#include "src/cpu/gathered_keys.h"
#include "src/cpu/parallel.h"
#include "src/cpu/row_sums.h"
#include "src/cpu/sparse.h"

namespace foveate::cpu {
namespace {

// Makes a task's gradients. Its shares of the keys' wait for `commit`, which keeps their order
// fixed.
class Differentiator {
 public:
  Differentiator(const VectorKernels& kernels, const Gather& call, const GatherGradients& gradients,
                 float* key_sums)
      : kernels_(kernels),
        call_(call),
        gradients_(gradients),
        key_sums_(key_sums),
        heads_(call.heads_per_group()),
        width_(round_up(call.columns(), kernels.lanes)),
        value_width_(call.own_values ? round_up(call.value_columns, kernels.lanes) : width_),
        keys_(kernels, call),
        d_query_(kernels, heads_, call.columns()),
        d_out_(kernels, heads_, call.value_columns),
        output_(kernels, gradients.out, gradients.d_out),
        terms_(ceil_div(heads_, kTileQueries)),
        row_sums_(terms_.size()),
        head_weights_(lanes_for_heads(heads_)),
        d_head_weights_(lanes_for_heads(heads_)),
        query_rows_(i64{heads_} * width_),
        d_out_rows_(i64{heads_} * value_width_),
        shares_(i64{call.selection.slots} * width_),
        value_shares_(call.own_values ? i64{call.selection.slots} * value_width_ : 0) {
    std::fill_n(ones_.data(), widest(), 1);
    std::fill_n(query_rows_.data(), i64{heads_} * width_, 0);
    std::fill_n(d_out_rows_.data(), i64{heads_} * value_width_, 0);
    share_keys_.reserve(call.selection.slots);
  }

  void operator()(i64 task) {
    begin(task);
    while (keys_.next_tile()) {
      keys_.for_each_block([&](HeadBlock block) { step(task, block); });
      share_keys_.insert(share_keys_.end(), keys_.keys, keys_.keys + keys_.count);
    }
    keys_.for_each_block([&](HeadBlock block) {
      for (int lane = 0; lane < block.heads; ++lane) {
        d_query_.write(block, lane, scale(), gradients_.d_query, call_.q.dtype,
                       keys_.first_row + block.first + lane);
      }
    });
    if (!gradients_.of_attention()) {
      std::copy_n(d_head_weights_.data(), heads_, gradients_.d_weights + keys_.first_row);
    }
  }

  void commit() {
    const auto add = [&](float* sums, int columns, const float* share, int width) {
      for (const int key : share_keys_) {
        kernels_.add(sums + keys_.number_of(key) * columns, share, columns);
        share += width;
      }
    };
    add(key_sums_, call_.columns(), shares_.data(), width_);
    if (call_.own_values) {
      add(key_sums_ + call_.key_rows() * call_.columns(), call_.value_columns, value_shares_.data(),
          value_width_);
    }
  }

 private:
  int widest() const { return std::max({width_, value_width_, kTileQueries}); }
  float scale() const { return gradients_.of_attention() ? call_.scale : 1; }

  void read_row(const TensorView& tensor, int head, float* to) const {
    kernels_.widen(to, row_of<void>(tensor, keys_.batch, keys_.query, keys_.first_head + head),
                   tensor.dtype, 1, static_cast<int>(tensor.sizes[3]), 0, 1);
  }

  void begin(i64 task) {
    keys_.begin(task);
    d_query_.clear();
    share_keys_.clear();
    if (gradients_.of_attention()) {
      d_out_.read(gradients_.d_out, keys_.batch, keys_.query, keys_.first_head);
    }
    for (int head = 0; head < heads_; ++head) {
      float* query = &query_rows_[i64{head} * width_];
      read_row(call_.q, head, query);
      for (int i = 0; i < call_.columns(); ++i) query[i] *= scale();
      if (gradients_.of_attention()) {
        read_row(gradients_.d_out, head, &d_out_rows_[i64{head} * value_width_]);
      }
    }
    if (gradients_.of_attention()) {
      if (read_terms()) sum_rows(task);
    } else {
      std::copy_n(gradients_.weights + keys_.first_row, heads_, head_weights_.data());
      std::fill_n(d_head_weights_.data(), heads_, 0);
    }
  }

  // Returns whether the task's rows are doubtful.
  bool read_terms() {
    const auto neighbour = static_cast<int>(neighbour_of(keys_.query, call_.q.sizes[1]));
    int alike = 0;
    bool far = false;
    for (int own = 0; own < heads_; ++own) {
      const int head = keys_.first_head + own;
      const OutputSums output =
          output_.sums_of({keys_.batch, keys_.query, head, 1}, {keys_.batch, neighbour, head, 1});
      set_terms(own, gradients_.rows.terms(keys_.statistic_of(own), head, output.dot));
      alike += int{output.is_like_neighbour(size_of(call_.q.dtype))};
      far |= is_far(gradients_.rows.lse[keys_.statistic_of(own)]);
    }
    return far || are_mostly_alike(alike, heads_);
  }

  void sum_rows(i64 task) {
    const SplitScale scale(call_.scale);
    for (LaneRowSums& sums : row_sums_) sums.clear();
    while (keys_.next_tile()) {
      keys_.for_each_block([&](HeadBlock block) {
        multiply(block);
        for (int i = 0; i < keys_.count * block.width; ++i) weights_[i] *= scale.sign;
        row_sums_[block.first / kTileQueries].add(kernels_, weights_.data(), d_products_.data(),
                                                  nullptr, keys_.count, block.width, scale.factor);
      });
    }
    for (int head = 0; head < heads_; ++head) {
      set_terms(head,
                scale.terms(gradients_.rows, keys_.statistic_of(head), keys_.first_head + head,
                            row_sums_[head / kTileQueries].of(head % kTileQueries)));
    }
    keys_.begin_task(task);
  }

  void set_terms(int head, RowTerms terms) {
    terms_[head / kTileQueries].set(head % kTileQueries, terms);
  }

  void multiply(HeadBlock block) {
    keys_.multiply(block, weights_.data());
    keys_.multiply_values(d_out_, block, d_products_.data());
  }

  void step(i64 task, HeadBlock block) {
    if (gradients_.of_attention()) {
      const LaneTerms& terms = terms_[block.first / kTileQueries];
      multiply(block);
      kernels_.weigh({weights_.data(), weights_.data(), d_products_.data(), nullptr, nullptr,
                      terms.shift, terms.lse, terms.delta, call_.scale, 1, keys_.count,
                      block.width});
    } else {
      float d_sums[kTileKeys];
      for (int i = 0; i < keys_.count; ++i) {
        d_sums[i] = gradients_.d_scores[task * call_.selection.slots + keys_.slots[i]];
      }
      keys_.multiply(block, d_products_.data());
      kernels_.differentiate_rectified(d_products_.data(), call_.index_floor,
                                       &head_weights_[block.first], keys_.count, block.width,
                                       d_sums, &d_head_weights_[block.first]);
    }
    keys_.accumulate(d_query_, block, ones_.data(), d_products_.data());
    add_to_shares(shares_, width_, block, d_products_, query_rows_, block.first > 0);
    if (!gradients_.of_attention()) return;
    add_to_shares(call_.own_values ? value_shares_ : shares_, value_width_, block, weights_,
                  d_out_rows_, !call_.own_values || block.first > 0);
  }

  void add_to_shares(const Buffer<float>& shares, int width, HeadBlock block,
                     const Buffer<float>& tile, const Buffer<float>& rows, bool keeps) {
    kernels_.multiply({&shares[share_keys_.size() * width], keeps ? ones_.data() : nullptr,
                       tile.data(), block.width, 1, &rows[i64{block.first} * width], keys_.count,
                       block.heads, width});
  }

  const VectorKernels& kernels_;
  const Gather& call_;
  const GatherGradients& gradients_;
  float* key_sums_;
  int heads_, width_, value_width_;
  GatheredKeys keys_;
  HeadLanes d_query_, d_out_;
  OutputReader output_;
  std::vector<LaneTerms> terms_;  // For each block of heads.
  std::vector<LaneRowSums> row_sums_;
  Buffer<float> head_weights_, d_head_weights_;                    // The indexer's.
  Buffer<float> query_rows_, d_out_rows_, shares_, value_shares_;  // With rows of those widths.
  Buffer<float> ones_ = Buffer<float>(widest()), weights_{kTileEntries}, d_products_{kTileEntries};
  std::vector<int> share_keys_;
};

}  // namespace

void run_differentiate(Team team, const Gather& call, const GatherGradients& gradients,
                       float* key_sums) {
  const i64 value_columns = call.own_values ? call.value_columns : 0;
  std::fill_n(key_sums, call.key_rows() * (call.columns() + value_columns), 0);
  share_in_order(team.threads, call.rows() > 0 ? call.queries() * call.groups : 0,
                 [&] { return Differentiator(team.kernels, call, gradients, key_sums); });
  const auto write = [&](const JoinedGradients& to, const float* sums, i64 columns) {
    share_items(team.threads, call.key_rows(), [&] {
      return [&](i64 row) {
        void* data = to.row(row, columns * size_of(call.q.dtype));
        write_row(dense_view(data, call.q.dtype, kCpu, {1, 1, 1, columns}), 0, 0, 0,
                  sums + row * columns, 1, 1);
      };
    });
  };
  write(gradients.d_keys, key_sums, call.columns());
  if (call.own_values) {
    write(gradients.d_values, key_sums + call.key_rows() * call.columns(), value_columns);
  }
}

}  // namespace foveate::cpu
