// Attention forward on `mma.sync` and `cp.async`. The generated source defines Element, kShape,
// Mask, Score and Dropout in namespace `instance`, and then includes this file.
//
// All warps load and compute. With one stage, a step's values arrive during its Q K^T, and the next
// keys during its P V. With two, both arrive a step early, and a step has one barrier. But a block
// of eight warps keeps both barriers, and half of its warps lag by one. Their softmax and P V then
// run beside the others' Q K^T, which mostly waits for shared memory.
#pragma once

#include "kernels/forward/combine.cuh"
#include "kernels/forward/pooling.cuh"
#include "kernels/forward/tangents.cuh"
#include "kernels/portable/steps.cuh"
#include "kernels/portable/tiles.cuh"
#include "kernels/portable/trades.cuh"
#include "kernels/tile/e4m3.cuh"

namespace foveate::instance {

constexpr int kThreads = kShape.threads(), kStrips = kShape.warps.strips;
constexpr int kStages = kShape.portable_stages();
constexpr bool kLags = kShape.lags(), kTrades = kShape.trades_weights;
constexpr int kOutputStrips = kTrades ? 2 : kStrips;
constexpr int kSliceColumns = kShape.value_size / (kTrades ? 2 : kShape.warps.slices);

using Scores = Accumulator<kShape.tile_keys>;
using Weights = RegisterTile<Element, kShape.tile_keys>;
using Kept = KeptBits<kShape.tile_keys>;
using Out = Accumulator<kSliceColumns>;

struct Tiles {
  ResidentTile<Element, kShape.tile_rows(), kShape.head_size, kShape.warps.reads_in_place()> query;
  struct {
    PaddedTile<Element, kShape.tile_keys, kShape.head_size> key;
    PaddedTile<Element, kShape.tile_keys, kShape.value_size> value;
  } stages[kStages];
};
struct Storage {
  Tiles twins[kShape.twins()];  // The second has the tangents.
  [[no_unique_address]] Choose<kTrades, Trades<kShape.warps.down, kShape.tile_keys>, Nothing>
      trades;
};
static_assert(sizeof(Storage) == kShape.shared_bytes());

// Where one head's keys or values lie.
class KeySource {
 public:
  FOVEATE_INLINE KeySource(const ForwardParams& params, const Task& task)
      : params_(params),
        batch_(params.segment<kShape.varlen>(task.batch).request),
        head_(static_cast<u32>(task.first_head) / params.walk.schedule.heads_per_key_head),
        keys_(kShape.has_ends ? params.walk.real_keys<true>()
                              : params.segment<kShape.varlen>(task.batch).keys) {}

  FOVEATE_INLINE void load(auto& tile, const StridedRows& from, const auto& columns) const {
    if constexpr (kShape.page_size == 0) {
      tile.template load<kThreads>(HeadRows<Element>{from, batch_, head_, keys_}, columns);
    } else {
      const auto row_at = [&](int column) -> SourceRow {
        const u32 key = columns.key_in(column);
        Pages pages = params_.pages;
        pages.size = kShape.page_size;
        const auto [page, row] = key < keys_ ? pages.place(batch_, key) : KeyPlace{-1, 0};
        return {from.row<Choose<kShape.e4m3_keys, u8, Element>>(page, head_, row), page >= 0};
      };
      if constexpr (kShape.e4m3_keys) {
        tile.template load_converted<kThreads>(row_at, [&](const u8* row, int column) {
          return column < from.columns ? widen_chunk<Element>(row + column) : uint4{};
        });
      } else {
        tile.template load<kThreads>(from.columns, row_at);
      }
    }
  }

 private:
  const ForwardParams& params_;
  int batch_, head_;
  u32 keys_;
};

// A warp's state for 16 rows.
struct Strip {
  Epilogue<Element, kShape> epilogue;
  Pooling<kShape> pooling;
  OnlineSoftmax softmax{};
  OnRows<Score, kShape.is_low()> score_rows{};

  FOVEATE_INLINE Strip(const ForwardParams& params, int index)
      : epilogue{params, index * kWarpRows}, pooling(params, index) {}
};

// `OnlineSoftmax::update` for all strips behind the same branches. It rescales their output, and
// returns whether it did.
FOVEATE_INLINE bool update_softmax(const ForwardParams& params, Strip* strips, Scores* scores,
                                   const Kept* undropped, Weights* weights, Out* out) {
  bool search = kShape.tangents || params.results.max_scores != nullptr;
  FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) search |= strips[i].softmax.far_from_zero;
  float added[kStrips][kThreadRows];
  for (;; search = true) {
    if (search) {
      FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
        strips[i].softmax.raise_maximum(scores[i], params.exponent_scale);
        out[i].scale_rows(strips[i].softmax.rescale);
      }
    }
    bool in_range = true;
    FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
      strips[i].softmax.weigh(
          scores[i], weights[i], params.exponent_scale, added[i],
          [&](int row, int slot) { return kShape.drops && !undropped[i].has(row, slot); });
      in_range &= OnlineSoftmax::in_range<Element>(added[i]);
    }
    if (__all_sync(kAllLanes, in_range || search)) break;
  }
  FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      strips[i].softmax.sum[row] += added[i][row];
    }
  }
  return search;
}

// It is a template, so that the tangents' and the trades' parts are instantiated only if they run.
template <bool kTangents>
FOVEATE_INLINE void run_task(const auto& params, const Mask& mask, const Score& score,
                             const Dropout& dropout, auto& shared, u32 ticket, Strip* strips,
                             int warp) {
  static_assert(!kTangents || kStrips == 1);
  const int slice = kShape.warps.slices == 1 ? 0 : warp / kShape.warps.down;
  const int first_column = (kTrades ? warp % 2 : slice) * kSliceColumns;
  Tiles &storage = shared.twins[0], &of_tangents = shared.twins[kTangents];
  Steps<kShape.walk()> steps(params.walk, ticket);
  const Task task = steps.task();
  if (kShape.varlen && task.first_query >= params.template segment<true>(task.batch).queries) {
    return;
  }
  const RowPlaces<kShape> places{params};
  const auto load_query = [&](Tiles& to, const StridedRows& from) {
    to.query.load<kThreads>(from.columns, [&](int row) -> SourceRow {
      const RowPosition at = places.position(task, row);
      return {places.row<Element>(from, at), places.is_real(at)};
    });
  };
  load_query(storage, params.query_rows);
  if constexpr (kTangents) load_query(of_tangents, params.tangents.query_rows);
  const KeySource source(params, task);
  const auto& next = steps.latest();
  int stage = 0;
  const auto load_values = [&](const auto& columns) {
    source.load(storage.stages[stage].value, params.value_rows, columns);
    if constexpr (kTangents) {
      source.load(of_tangents.stages[stage].value, params.tangents.value_rows, columns);
    }
  };
  // After the last step this loads zeros, which costs less than a branch in every step.
  const auto load_next_keys = [&] {
    source.load(storage.stages[stage].key, params.key_rows, next.columns);
    if constexpr (kTangents) {
      source.load(of_tangents.stages[stage].key, params.tangents.key_rows, next.columns);
    }
  };
  steps.advance();
  load_next_keys();
  if constexpr (kStages > 1) load_values(next.columns);

  Out out[kOutputStrips] = {};
  Choose<kTangents, Tangents<Element, kShape, kSliceColumns>, NoTangents> tangents;
  if constexpr (kTangents) tangents.clear();
  FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
    strips[i].softmax.reset();
    strips[i].pooling.begin_task(next.columns.starts[0]);
    strips[i].score_rows = strips[i].epilogue.on_rows(score, task);
  }
  const bool lags = warp >= 4;  // A multiprocessor deals the warps out to its four quarters.
  if (kLags && lags) await_tiles();
  do {
    const auto step = next;
    steps.advance();
    const auto evaluate = [&](const auto& functor, int strip, Kept& bits) {
      bits.evaluate(functor, strips[strip].epilogue.on_rows(functor, task), step.columns,
                    params.walk.schedule.keys);
    };
    const bool partial = step.is(Step::kStoredBits | Step::kEvaluateMask);
    Kept kept[kStrips] = {}, undropped[kStrips];
    if (partial) {
      FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
        if (step.is(Step::kStoredBits)) {
          kept[i].load(params.walk.stored_bits.of_tile(step.slot(), kShape.tile_queries()),
                       strips[i].epilogue.first_row * 2 + lane_index());
        } else {
          evaluate(mask, i, kept[i]);
        }
      }
    }

    const auto &tiles = storage.stages[stage], &tangent_tiles = of_tangents.stages[stage];
    stage = (stage + 1) % kStages;
    await_tiles();
    if constexpr (kStages == 1) load_values(step.columns);
    if constexpr (kLags) load_next_keys();
    Scores scores[kStrips];
    const int first_row = strips[0].epilogue.first_row;
    times_transposed<kShape.head_size, kStrips>(scores, storage.query, first_row, tiles.key);
    if constexpr (kTangents) {
      times_transposed<kShape.head_size>(&tangents.scores, storage.query, first_row,
                                         tangent_tiles.key);
      add_times_transposed<kShape.head_size>(&tangents.scores, of_tangents.query, first_row,
                                             tiles.key);
    }
    if constexpr (kStages == 1 || kLags) await_tiles();
    if constexpr (!kLags) load_next_keys();
    if constexpr (kStages > 1) load_values(next.columns);

    FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
      if constexpr (kShape.drops) evaluate(dropout, i, undropped[i]);
      if constexpr (kTangents) {
        tangents.modify(params.tangents, scores[i], score, strips[i].score_rows, step.columns);
      } else {
        modify_scores(scores[i], score, strips[i].score_rows, step.columns);
      }
    }
    if (partial) {
      FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) kept[i].apply(scores[i]);
    }
    FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
      if (slice == 0) strips[i].pooling.note(scores[i], step.columns.starts[0]);
    }
    Weights weights[kOutputStrips];
    const bool searched = update_softmax(params, strips, scores, undropped, weights, out);
    if constexpr (kTrades) shared.trades.trade_step(warp, strips->softmax, searched, weights, out);
    if constexpr (kTangents) {
      tangents.weigh(strips->softmax, *scores, params.exponent_scale,
                     [&](int row, int slot) { return kShape.drops && !undropped->has(row, slot); });
      tangents.rescale(strips->softmax, *out);
      add_times(&tangents.out, weights, tangent_tiles.value, first_column);
      add_times(&tangents.out, &tangents.weights, tiles.value, first_column);
    }
    add_times<kOutputStrips>(out, weights, tiles.value, first_column);
  } while (!next.is(Step::kStop));
  if (kLags && !lags) await_tiles();

  FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
    float normalisers[kThreadRows];
    strips[i].epilogue.finish_rows(task, strips[i].softmax, normalisers);
    if (slice == 0) strips[i].pooling.finish_task(task, strips[i].softmax);
    out[i].scale_rows(normalisers);
    strips[i].epilogue.store_output(task, out[i], first_column);
    if constexpr (kTrades) {
      shared.trades.trade_normalisers(warp, normalisers, out[1]);
      strips[1].epilogue.store_output(task, out[1], first_column);
    }
    if constexpr (kTangents) {
      float shifts[kThreadRows];
      tangents.finish_rows(params, strips[i].epilogue, task, strips[i].softmax, shifts);
      tangents.store_output(params.tangents, strips[i].epilogue, task, out[i], normalisers, shifts,
                            first_column);
    }
  }
  await_tiles();
}

extern "C" __global__ void __launch_bounds__(kThreads, kShape.blocks_per_sm)
    foveate_forward(const __grid_constant__ ParamsOf<kShape> params,
                    const __grid_constant__ Mask mask, const __grid_constant__ Score score,
                    const __grid_constant__ Dropout dropout) {
  extern __shared__ Storage shared[];
  await_earlier_kernels(kShape.varlen && params.runs_beside);
  const int warp = warp_index(), first_strip = warp % kShape.warps.down * kStrips;
  static_assert(kOutputStrips <= 2);
  Strip strips[] = {{params, first_strip}, {params, first_strip ^ (kOutputStrips - 1)}};
  for (u32 ticket = blockIdx.x; ticket < params.walk.schedule.tasks; ticket += gridDim.x) {
    run_task<kShape.tangents>(params, mask, score, dropout, shared[0], ticket, strips, warp);
  }
}

}  // namespace foveate::instance
