// Attention forward on `mma.sync` and `cp.async`. The generated source defines Element, kShape,
// Mask, Score and Dropout in namespace `instance`, and then includes this file.
//
// All warps load and compute. A step's values arrive during its Q K^T, and the next keys during its
// P V.
#pragma once

#include "kernels/forward/combine.cuh"
#include "kernels/forward/pooling.cuh"
#include "kernels/portable/tiles.cuh"
#include "kernels/walk/task_walk.cuh"

namespace foveate::instance {

constexpr int kThreads = kShape.threads(), kStrips = kShape.warps.strips;
constexpr int kSliceColumns = kShape.value_size / kShape.warps.slices;

struct Storage {
  ResidentTile<Element, kShape.tile_queries(), kShape.head_size> query;
  PaddedTile<Element, kShape.tile_keys, kShape.head_size> key;
  PaddedTile<Element, kShape.tile_keys, kShape.value_size> value;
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
    tile.template load<kThreads>(from.columns, [&](int column) -> SourceRow {
      const u32 key = columns.key_in(column);
      if constexpr (kShape.page_size == 0) {
        return {from.row<Element>(batch_, head_, key), key < keys_};
      } else {
        Pages pages = params_.pages;
        pages.size = kShape.page_size;
        const auto [page, row] = key < keys_ ? pages.place(batch_, key) : KeyPlace{-1, 0};
        return {from.row<Element>(page, head_, row), page >= 0};
      }
    });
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
  OnRows<Score, kShape.packs_and_splits()> score_rows{};

  FOVEATE_INLINE Strip(const ForwardParams& params, int index)
      : epilogue{params, index * kWarpRows}, pooling(params, index) {}
};

FOVEATE_INLINE void run_task(const ForwardParams& params, const Mask& mask, const Score& score,
                             const Dropout& dropout, Storage& storage, u32 ticket, Strip* strips,
                             int slice) {
  TaskWalk<kShape.walk()> walk(params.walk, ticket);
  const Task task = walk.task();
  const RowPlaces<kShape> places{params};
  storage.query.load<kThreads>(params.query_rows.columns, [&](int row) -> SourceRow {
    const RowPosition at = places.position(task, row);
    return {places.row<Element>(params.query_rows, at), places.is_real(at)};
  });
  const KeySource source(params, task);
  auto next = walk.next().for_all_lanes();
  source.load(storage.key, params.key_rows, next.columns);

  Accumulator<kSliceColumns> out[kStrips];
  FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
    out[i].clear();
    strips[i].softmax.reset();
    strips[i].pooling.begin_task(next.columns.starts[0]);
    strips[i].score_rows = strips[i].epilogue.on_rows(score, task);
  }
  do {
    const auto step = next;
    next = walk.next().for_all_lanes();
    const auto evaluate = [&](const auto& functor, int strip, KeptBits<kShape.tile_keys>& bits) {
      bits.evaluate(functor, strips[strip].epilogue.on_rows(functor, task), step.columns,
                    params.walk.schedule.keys);
    };
    KeptBits<kShape.tile_keys> kept[kStrips] = {};
    FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
      if (step.is(Step::kStoredBits)) {
        kept[i].load(params.walk.stored_bits.of_tile(step.slot(), kShape.tile_queries()),
                     strips[i].epilogue.first_row * 2 + lane_index());
      }
      if (step.is(Step::kEvaluateMask)) evaluate(mask, i, kept[i]);
    }

    await_tiles();
    source.load(storage.value, params.value_rows, step.columns);
    Accumulator<kShape.tile_keys> scores[kStrips];
    times_transposed<kShape.head_size, kStrips>(scores, storage.query, strips[0].epilogue.first_row,
                                                storage.key);
    await_tiles();
    if (!next.is(Step::kStop)) source.load(storage.key, params.key_rows, next.columns);

    RegisterTile<Element, kShape.tile_keys> weights[kStrips];
    FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
      Strip& strip = strips[i];
      modify_scores(scores[i], score, strip.score_rows, step.columns);
      if (step.is(Step::kStoredBits | Step::kEvaluateMask)) kept[i].apply(scores[i]);
      if (slice == 0) strip.pooling.note(scores[i], step.columns.starts[0]);
      KeptBits<kShape.tile_keys> undropped;
      if constexpr (kShape.drops) evaluate(dropout, i, undropped);
      strip.softmax.update(
          scores[i], weights[i], params.exponent_scale, params.results.max_scores != nullptr,
          [&](int row, int slot) { return kShape.drops && !undropped.has(row, slot); });
      if (strip.softmax.searched) out[i].scale_rows(strip.softmax.rescale);
    }
    add_times<kStrips>(out, weights, storage.value, slice * kSliceColumns);
  } while (!next.is(Step::kStop));

  FOVEATE_UNROLL for (int i = 0; i < kStrips; ++i) {
    float normalisers[kThreadRows];
    strips[i].epilogue.finish_rows(task, strips[i].softmax, normalisers);
    if (slice == 0) strips[i].pooling.finish_task(task, strips[i].softmax);
    out[i].scale_rows(normalisers);
    strips[i].epilogue.store_output(task, out[i], slice * kSliceColumns);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kShape.blocks_per_sm)
    foveate_forward(const __grid_constant__ ForwardParams params, const __grid_constant__ Mask mask,
                    const __grid_constant__ Score score, const __grid_constant__ Dropout dropout) {
  extern __shared__ Storage shared[];
  await_earlier_kernels();
  const int warp = warp_index(), first_strip = warp % kShape.warps.down * kStrips;
  const int slice = kShape.warps.slices == 1 ? 0 : warp / kShape.warps.down;
  static_assert(kStrips <= 2);
  Strip strips[] = {{params, first_strip}, {params, first_strip + kStrips - 1}};
  for (u32 ticket = blockIdx.x; ticket < params.walk.schedule.tasks; ticket += gridDim.x) {
    run_task(params, mask, score, dropout, shared[0], ticket, strips, slice);
  }
}

}  // namespace foveate::instance
