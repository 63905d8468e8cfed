// The four warps that multiply. Each has a strip of a piece's rows. Where there are fewer strips
// than warps, those with the same rows divide each tile's keys, and join their sums at the end.
#pragma once

#include "kernels/decode/products.cuh"
#include "kernels/tile/results.cuh"
#include "kernels/tile/user_functions.cuh"

namespace foveate::instance {

class Consumer {
 public:
  FOVEATE_INLINE Consumer(const DecodeParams& params, const Score& score, Storage& storage,
                          int warp)
      : params_(params), score_(score), storage_(storage), warp_(warp) {}

  FOVEATE_INLINE void run() {
    for (;;) {
      storage_.ring.await(at_);
      row_count_ = uniform(step().row_count);
      if (row_count_ == 0) return;
      strips_ = row_count_ <= kStrip ? 1 : (row_count_ <= 2 * kStrip ? 2 : kDecodeWarps);
      attend();
      join();
      const DecodeRow rows[] = {step().rows[row_in_tile(0)], step().rows[row_in_tile(1)]};
      release();
      if (warp_ < strips_) finish(rows);
    }
  }

 private:
  FOVEATE_INLINE const DecodeStep& step() const { return storage_.steps[at_.stage]; }
  FOVEATE_INLINE int own_strip() const { return warp_ & (strips_ - 1); }
  FOVEATE_INLINE int row_in_tile(int row) const { return own_strip() * kStrip + row_in_warp(row); }
  FOVEATE_INLINE int head_of(int row) const {
    const u32 heads = params_.packed_heads;
    return blockIdx.x % params_.streams * heads + min(row_in_tile(row), row_count_ - 1) % heads;
  }

  FOVEATE_INLINE void release() {
    __syncwarp();
    storage_.ring.release_for_warp(at_);
    at_.advance();
  }

  // It holds on to the piece's last stage.
  FOVEATE_INLINE void attend() {
    Query query;
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const DecodeRow at = step().rows[row_in_tile(row)];
      load_query_row(query, row, params_.query.row<Element>(at.request, head_of(row), at.row));
    }
    const auto on = OnRows<Score, true>::at(score_, [&](int row) {
      const DecodeRow at = step().rows[row_in_tile(row)];
      return RowPosition{at.request, head_of(row), at.position};
    });
    softmax_.reset(), out_.clear();
    const int first = warp_ - own_strip();
    const int end = own_strip() * kStrip < row_count_ ? first + strips_ : first;
    for (;;) {
#pragma unroll 1
      for (int strip = first; strip < end; ++strip) {
        if (bits_of(step().seen, strip) != 0) add_strip(query, on, strip);
      }
      if (step().ends_piece) return;
      release();
      storage_.ring.await(at_);
    }
  }

  FOVEATE_INLINE void add_strip(const Query& query, const OnRows<Score, true>& on, int strip) {
    Accumulator<kStrip> scores = multiply_keys(query, storage_, at_.stage, strip);
    modify_scores(scores, score_, on, Columns<kStrip, kStrip>{step().first_key + strip * kStrip});
    if (step().partial) {
      scores.for_each([&](float& score, int row, int slot) {
        const u32 bits = bits_of(step().kept[row_in_tile(row)], strip);
        if ((bits >> column_in_tile(slot) & 1) == 0) score = -infinity();
      });
    }
    RegisterTile<Element, kStrip> weights;
    softmax_.update(scores, weights, params_.exponent_scale, false, [](int, int) { return false; });
    if (softmax_.searched) out_.scale_rows(softmax_.rescale);
    add_values(out_, weights, storage_, at_.stage, strip);
  }

  // In each round the upper half of the warps hand their sums to the lower half. A warp writes
  // where it has read itself, so only the first round must wait for the others' reads.
  FOVEATE_INLINE void join() {
    constexpr int kBarrier = 1, kThreads = kDecodeWarps * kWarpSize;
    constexpr int kFours = kThreadRows * Output::kSlots / 4;
    if (strips_ == kDecodeWarps) return;
    named_barrier_wait<kThreads>(kBarrier);
#pragma unroll 1
    for (int half = kDecodeWarps / 2; half >= strips_; half /= 2) {
      const int room = half == 1 ? 1 : warp_ % 2;
      float4* sums = storage_.tiles[at_.stage] + room * kFours * kWarpSize + lane_index();
      float4& statistics = storage_.statistics[at_.stage][room][lane_index()];
      float* own = out_.values;
      if (warp_ >= half && warp_ < 2 * half) {
        statistics = {softmax_.maximum[0], softmax_.maximum[1], softmax_.sum[0], softmax_.sum[1]};
        FOVEATE_UNROLL for (int i = 0; i < kFours; ++i) {
          sums[i * kWarpSize] = {own[4 * i], own[4 * i + 1], own[4 * i + 2], own[4 * i + 3]};
        }
      }
      named_barrier_wait<kThreads>(kBarrier);
      if (warp_ >= half) continue;
      const float4 theirs = statistics;
      const float2 upper = join_statistics(0, theirs.x, theirs.z);
      const float2 lower = join_statistics(1, theirs.y, theirs.w);
      FOVEATE_UNROLL for (int i = 0; i < kFours; ++i) {
        const float4 four = sums[i * kWarpSize];
        own[4 * i] = own[4 * i] * upper.x + four.x * upper.y;
        own[4 * i + 1] = own[4 * i + 1] * upper.x + four.y * upper.y;
        own[4 * i + 2] = own[4 * i + 2] * lower.x + four.z * lower.y;
        own[4 * i + 3] = own[4 * i + 3] * lower.x + four.w * lower.y;
      }
    }
  }

  // Returns what this warp's output and the other's are to be multiplied by.
  FOVEATE_INLINE float2 join_statistics(int row, float maximum, float sum) {
    const float top = fmaxf(softmax_.maximum[row], maximum);
    const auto weight = [&](float of) {
      return approximate(op::Exp2{}, (of - top) * params_.exponent_scale);
    };
    const float2 weights{weight(softmax_.maximum[row]), weight(maximum)};
    softmax_.maximum[row] = top;
    softmax_.sum[row] = softmax_.sum[row] * weights.x + sum * weights.y;
    return weights;
  }

  FOVEATE_INLINE void finish(const DecodeRow (&rows)[kThreadRows]) {
    const Results& results = params_.results;
    const bool leads_quad = threadIdx.x % kQuad == 0;
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const float maximum = softmax_.maximum[row], sum = sum_lanes<kQuad>(softmax_.sum[row]);
      if (row_in_tile(row) >= row_count_) continue;
      const DecodeRow& at = rows[row];
      if (at.part >= 0) {
        if (leads_quad)
          reinterpret_cast<float2*>(results.split_statistics)[at.part] = {maximum, sum};
        store_output_row(out_, row, 1, results.split_out + i64{at.part} * kShape.value_size);
      } else {
        const int head = head_of(row);
        const ResultRow result{params_.varlen.lse_index(at.request, head, at.row), head};
        store_output_row(out_, row, finish_row(results, result, maximum, sum, leads_quad),
                         results.out.row<Element>(at.request, head, at.row));
      }
    }
  }

  const DecodeParams& params_;
  const Score& score_;
  Storage& storage_;
  int warp_, row_count_, strips_;
  Cursor<kShape.stages> at_;
  OnlineSoftmax softmax_;
  Output out_;
};

}  // namespace foveate::instance
