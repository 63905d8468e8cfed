// The forward loop's products together with their tangents, in fp32. See kernels/params/tangents.h.
#pragma once

#include <algorithm>

#include "kernels/params/tangents.h"
#include "src/cpu/forward_products.h"

namespace foveate::cpu {

class TangentForward {
 public:
  TangentForward(const VectorKernels& kernels, const Attention& call)
      : kernels_(kernels),
        call_(call),
        given_(*call.tangents),
        primal_(kernels, call),
        query_(i64{kTileQueries} * call.head_size()),
        out_(i64{kTileQueries} * call.value_size()) {
    std::ranges::fill(ones_, 1);
  }

  void begin(const TileRows& rows) {
    primal_.begin(rows);
    width_ = rows.width;
    std::fill_n(out_.data(), call_.value_size() * width_, 0);
    std::ranges::fill(weighted_, 0), std::ranges::fill(mean_, 0);
    read_lanes(given_.query, rows, query_.data());
  }

  void score(KeyTile keys, float* scores) const {
    primal_.score(keys, scores);
    primal_.add_scores(scores_.data(), nullptr, call_.key, keys, query_.data());
    primal_.add_scores(scores_.data(), ones_, given_.key, keys, primal_.query());
  }

  // Takes the scores and their tangents through the score function.
  void modify(TileFunction& function, KeyTile keys, float* scores) const {
    for (int i = 0; i < keys.count * width_; ++i) scores_[i] *= given_.slope_factor;
    const std::vector<int>& results = call_.score.program->results;
    if (results.size() == 1) return;
    const auto through_function = [&](const Routine& strip, int start, int count) {
      std::copy_n(strip.values<float>(results[0]), count, scores + start);
      float* tangents = &scores_[start];
      kernels_.scale_nonzero(tangents, strip.values<float>(results[1]), count);
      for (std::size_t read = 2; read < results.size(); read += 2) {
        const auto* amounts = strip.values<float>(results[read]);
        const auto* offsets = strip.values<i64>(results[read + 1]);
        for (int i = 0; i < count; ++i) tangents[i] += amounts[i] * given_.captured[offsets[i]];
      }
    };
    function.each_strip(keys.first, keys.count, scores, through_function);
  }

  void absorb(KeyTile keys, float* scores, const int* kept, const int* undropped,
              SoftmaxState& state) {
    kernels_.softmax(scores, kept, keys.count, width_, call_.score.factor * kLog2E, state);
    centre(scores, keys.count, state);
    if (undropped != nullptr) {
      kernels_.zero_unless(scores, undropped, keys.count * width_);
      kernels_.zero_unless(scores_.data(), undropped, keys.count * width_);
    }
    primal_.add_values(primal_.out(), state.rescale, call_.value, keys, scores);
    primal_.add_values(out_.data(), state.rescale, call_.value, keys, scores_.data());
    primal_.add_values(out_.data(), ones_, given_.value, keys, scores);
  }

  void end() const {}

  void finish(int lane, int head, i64 row, float lse) {
    if (given_.lse != nullptr) given_.lse[row] = mean_[lane];
    if (!call_.sinks.given()) return;
    const float shift = shift_for_sink(call_.sinks, given_.sinks, head, lse, mean_[lane]);
    for (int i = lane; i < call_.value_size() * width_; i += width_) {
      out_[i] += shift * primal_.out()[i];
    }
  }

  void write(const TileRows& rows, int lane, float factor) const {
    primal_.write(rows, lane, factor);
    write_row(given_.out, rows.batch, rows.heads[lane], rows.queries[lane], &out_[lane], width_,
              factor);
  }

 private:
  // Moves the means, and turns the scores' tangents into the weights'.
  void centre(const float* weights, int keys, const SoftmaxState& state) {
    float* tangents = scores_.data();
    for (int i = 0; i < keys * width_; ++i) tangents[i] = weights[i] == 0 ? 0 : tangents[i];
    kernels_.sum_products(weighted_, state.rescale, weights, tangents, keys, width_);
    float shift[kTileQueries];
    for (int lane = 0; lane < width_; ++lane) {
      shift[lane] = move_mean(mean_[lane], weighted_[lane], state.sum[lane]);
    }
    const float* primal = primal_.out();
    for (int line = 0; line < call_.value_size() * width_; line += width_) {
      for (int lane = 0; lane < width_; ++lane) {
        out_[line + lane] += shift[lane] * primal[line + lane];
      }
    }
    for (int line = 0; line < keys * width_; line += width_) {
      for (int lane = 0; lane < width_; ++lane) {
        tangents[line + lane] = weights[line + lane] * (tangents[line + lane] - mean_[lane]);
      }
    }
  }

  const VectorKernels& kernels_;
  const Attention& call_;
  const Tangents& given_;
  WideForward primal_;
  int width_ = 0;
  Buffer<float> query_, out_, scores_{kTileEntries};
  alignas(kVectorAlignment) float ones_[kTileQueries] = {};
  alignas(kVectorAlignment) float weighted_[kTileQueries] = {};
  alignas(kVectorAlignment) float mean_[kTileQueries] = {};
};

}  // namespace foveate::cpu
