// The loop of the portable kernels that gather single keys.
//
// Four warps share each strip of 16 heads. Each multiplies a quarter of the columns, and they add
// up their products through shared memory, so all four know every score.
#pragma once

#include "kernels/gather/task.cuh"
#include "kernels/portable/tiles.cuh"

namespace foveate {

template <class Element, GatherShape kShape>
class GatherSteps {
 public:
  static constexpr int kHeads = kShape.task_heads(), kSlots = kShape.step_slots();
  static constexpr int kSlices = kShape.warps.slices, kWarps = kShape.threads() / kWarpSize;
  static constexpr int kValueColumns = kShape.padded_value_columns();
  static constexpr bool kHasValues = kShape.has_d_out();
  using Products = Accumulator<kSlots>;

  struct Keys {
    PaddedTile<Element, kSlots, kShape.padded_columns()> rows;
    Choose<kShape.own_values, PaddedTile<Element, kSlots, kValueColumns>, UnusedTile> value_rows;
    int indices[kSlots];  // -1 in an unused slot.

    FOVEATE_INLINE const auto& values() const {
      if constexpr (kShape.own_values) {
        return value_rows;
      } else {
        return rows;
      }
    }
  };
  struct Storage {
    ResidentTile<Element, kHeads, kShape.padded_columns()> query;
    Choose<kHasValues, ResidentTile<Element, kHeads, kValueColumns>, UnusedTile> d_out;
    // For the scores' gradients and the weights, and the products that make them.
    PaddedTile<Element, kHeads, kSlots> pairs[kHasValues ? 2 : 1];
    float4 parts[kHasValues ? 2 : 1][kWarps][kSlots / 8][kWarpSize];
    Keys keys[kShape.portable_stages];
  };
  static_assert(sizeof(Storage) == kShape.shared_bytes());

  struct Slots {
    u32 first, used;

    // For one of a thread's columns.
    FOVEATE_INLINE bool has(int slot) const { return (used >> column_in_tile(slot) & 1) != 0; }
  };

  const GatherParams& params;
  Storage& storage;
  const GatherTask& task;
  int warp;

  FOVEATE_INLINE int slice() const { return warp % kSlices; }
  FOVEATE_INLINE int first_head() const { return warp / kSlices * kWarpRows; }
  // Which of the task's heads one of a thread's rows is.
  FOVEATE_INLINE int head(int row) const { return first_head() + row_in_warp(row); }
  FOVEATE_INLINE bool is_real(int row) const { return head(row) < task.heads; }
  FOVEATE_INLINE i64 row_number(int row) const {
    return task.row_number(params.schedule, head(row));
  }
  FOVEATE_INLINE i64 slot_number(Slots slots, int slot) const {
    return task.query_number(params.schedule) * params.selection.slots + slots.first +
           column_in_tile(slot);
  }

  // The block calls `take(slots, keys, Q K^T, d_out V^T)` for each step with a slot in use.
  template <class Take>
  FOVEATE_INLINE void for_each(Take take) const {
    load_heads(storage.query, params.query_rows);
    if constexpr (kHasValues) load_heads(storage.d_out, params.d_out_rows);
    const auto list = task.slots<kShape>(params);
    Slots next = fetch(list, task.first_slot(params.schedule), storage.keys[0]);
    for (int stage = 0; next.used != 0;) {
      const Slots slots = next;
      const Keys& keys = storage.keys[stage];
      const auto fetch_next = [&] {
        stage = (stage + 1) % kShape.portable_stages;
        next = fetch(list, slots.first + kSlots, storage.keys[stage]);
      };
      await_tiles();
      if constexpr (kShape.portable_stages > 1) fetch_next();
      multiply_slice(0, storage.query, keys.rows);
      if constexpr (kHasValues) multiply_slice(1, storage.d_out, keys.values());
      __syncthreads();
      Products products = total(0), d_weights = total(kHasValues ? 1 : 0);
      take(slots, keys, products, d_weights);
      if constexpr (kShape.portable_stages == 1) __syncthreads(), fetch_next();
    }
    await_tiles();
  }

 private:
  FOVEATE_INLINE void load_heads(auto& tile, const StridedRows& from) const {
    tile.template load<kShape.threads()>(from.columns, [&](int head) -> SourceRow {
      return {from.row<Element>(task.batch, task.query, task.first_head + head), head < task.heads};
    });
  }

  // Starts to load the first step from this slot on that has one in use.
  FOVEATE_INLINE Slots fetch(const auto& list, u32 first, Keys& to) const {
    for (; first < list.length; first += kSlots) {
      const int key = lane_index() < kSlots ? list.key(first + lane_index()) : -1;
      const u32 used = __ballot_sync(kAllLanes, key >= 0);
      if (used == 0) continue;
      if (threadIdx.x < kSlots) to.indices[threadIdx.x] = key;
      if constexpr (kShape.selects) {
        load_selected(to.rows, kShape.columns, params.selected.keys, key);
        if constexpr (kShape.own_values) {
          load_selected(to.value_rows, kShape.value_columns, params.selected.values, key);
        }
      } else {
        load_listed(to.rows, key);
      }
      return {first, used};
    }
    return {};
  }

  // In these two, each lane has the key of one slot.
  FOVEATE_INLINE void load_selected(auto& tile, int columns, const JoinedRows& from,
                                    int key) const {
    const int head = params.selected.key_head(task.group);
    const u8* row = key < 0 ? nullptr : params.selected.row(from, task.batch, head, key);
    tile.template load<kShape.threads()>(columns, [&](int slot) -> SourceRow {
      const u64 own = __shfl_sync(kAllLanes, reinterpret_cast<u64>(row), slot);
      // The copy of an unused slot reads nothing, but is given an address all the same.
      return {own != 0 ? reinterpret_cast<const void*>(own) : params.query_rows.data, own != 0};
    });
  }
  FOVEATE_INLINE void load_listed(auto& tile, int key) const {
    ListedRow latest;
    const auto row_at = [&](int slot) -> SourceRow {
      const int own = __shfl_sync(kAllLanes, key, slot);
      latest = task.row_of<kShape>(params, max(own, 0));
      return {latest.data, own >= 0};
    };
    if constexpr (kShape.has_v4_rows()) {
      tile.template load_converted<kShape.threads()>(
          row_at, [&](const u8*, int column) { return expand_v4(latest, column); });
    } else if constexpr (kShape.expands()) {
      tile.template load_converted<kShape.threads()>(row_at, expand);
    } else {
      tile.template load<kShape.threads()>(kShape.columns, row_at);
    }
  }

  FOVEATE_INLINE static uint4 expand(const u8* data, int column) {
    const auto& row = *reinterpret_cast<const QuantizedRow*>(data);
    if (column >= kLatentSize) return load_once(row.rotary + (column - kLatentSize));
    return expand_eight<Element>(data + column, row.scales[column / QuantizedRow::kTileSize]);
  }

  FOVEATE_INLINE static uint4 expand_v4(ListedRow row, int column) {
    constexpr int kLatent = sizeof(V4Row::latent);
    if (column < kLatent) {
      const u8 scale = row.data[row.scales_offset + column / V4Row::kTileSize];
      return expand_eight<Element>(row.data + column, decode_e8m0(scale));
    }
    const u8* rotary = row.data + kLatent + (column - kLatent) * sizeof(BFloat16);
    const uint2 low = load_pair_once(rotary), high = load_pair_once(rotary + sizeof low);
    return {low.x, low.y, high.x, high.y};
  }

  template <class Heads>
  FOVEATE_INLINE void multiply_slice(int which, const Heads& heads, const auto& rows) const {
    constexpr int kDepth = Heads::kWidth / kSlices;
    Products part;
    times_transposed<kDepth>(&part, heads, first_head(), rows, slice() * kDepth);
    FOVEATE_UNROLL for (int i = 0; i < kSlots / 8; ++i) {
      const float* four = part.values + 4 * i;
      storage.parts[which][warp][i][lane_index()] = {four[0], four[1], four[2], four[3]};
    }
  }

  FOVEATE_INLINE Products total(int which) const {
    Products sums;
    sums.clear();
    FOVEATE_UNROLL for (int i = 0; i < kSlots / 8; ++i) {
      FOVEATE_UNROLL for (int other = 0; other < kSlices; ++other) {
        const float4 four = storage.parts[which][warp - slice() + other][i][lane_index()];
        float* to = sums.values + 4 * i;
        to[0] += four.x, to[1] += four.y, to[2] += four.z, to[3] += four.w;
      }
    }
    return sums;
  }
};

}  // namespace foveate
