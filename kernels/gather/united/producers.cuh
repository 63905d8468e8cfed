// One warp turns each task's windows and its union into steps, and three bring their rows.
#pragma once

#include "kernels/gather/copies.cuh"
#include "kernels/gather/united/storage.cuh"

namespace foveate {

// As BlockSlots, for several queries. A whole warp holds it, and each lane knows one of them.
class UnitedSlots {
 public:
  struct Slot {
    u32 key, users;
  };

  FOVEATE_INLINE UnitedSlots(const GatherParams& params, const GatherTask& task)
      : params_(params),
        queries_(min(params.schedule.task_queries, params.schedule.queries - task.query)) {
    const SelectedKeys& selected = params.selected;
    const Sight& sight = selected.sight;
    const int query = task.query + min(lane_index(), queries_ - 1);
    const int shift = sight.has_local ? sight.keys : 0;
    horizon_ = sight.end(task.batch, query);
    window_ = sight.window_of(task.batch, query);
    window_ = {window_.first + shift, window_.end + shift};
    const bool has_window = window_.size() > 0;
    near_.end = __reduce_max_sync(kAllLanes, has_window ? window_.end : 0);
    near_.first = __reduce_min_sync(kAllLanes, has_window ? window_.first : near_.end);

    const UnitedSets& united = params.united;
    const i64 stream =
        i64{task.batch} * selected.sets.groups + task.group / selected.groups_per_set;
    const i64 number = stream * united.tiles + task.query / united.tile_queries;
    entries_ = united.entries + number * united.capacity;
    length_ = selected.count_slots(near_.size(), united.lengths[number],
                                   __reduce_max_sync(kAllLanes, horizon_));
  }

  FOVEATE_INLINE u32 steps() const { return ceil_div<u32>(length_, kStepSlots); }
  FOVEATE_INLINE bool is_near(u32 slot) const { return slot < window_slots(); }

  // With all the queries that might use it.
  FOVEATE_INLINE Slot read(u32 slot) const {
    if (slot >= length_) return {};
    if (is_near(slot)) return {near_.first + slot, ~0U};
    const u32 size = params_.selected.sets.block_size, place = slot - window_slots();
    const UnitedBlock entry = entries_[place / size];
    return {entry.block * size + place % size, entry.users};
  }

  // Leaves those that do. Most steps lie before every query's horizon, and in no window.
  template <int kEach>
  FOVEATE_INLINE void narrow(u32 step, Slot (&slots)[kEach]) const {
    u32 last = 0;
    FOVEATE_UNROLL for (const Slot& slot : slots) last = max(last, slot.key);
    last = __reduce_max_sync(kAllLanes, last);
    const bool near = is_near(step * kStepSlots);
    const bool clear =
        last < horizon_ && (window_.size() == 0 || last < static_cast<u32>(window_.first));
    if (!near && __all_sync(kAllLanes, clear)) return;
    FOVEATE_UNROLL for (Slot& slot : slots) slot.users &= lowest_bits(queries_);
    for (int query = 0; query < queries_; ++query) {
      const u32 horizon = __shfl_sync(kAllLanes, horizon_, query);
      const WindowKeys window{__shfl_sync(kAllLanes, window_.first, query),
                              __shfl_sync(kAllLanes, window_.end, query)};
      FOVEATE_UNROLL for (Slot& slot : slots) {
        const bool uses = near ? window.has(slot.key) : slot.key < horizon && !window.has(slot.key);
        if (!uses) slot.users &= ~(1U << query);
      }
    }
  }

 private:
  FOVEATE_INLINE u32 window_slots() const {
    return round_up<u32>(near_.size(), BlockSlots::kWindowGrain);
  }

  const GatherParams& params_;
  int queries_;
  u32 horizon_, length_;
  WindowKeys window_, near_;  // The lane's query's, and all together.
  const UnitedBlock* entries_;
};

// A task without keys takes one empty step, which yields its zeros.
template <class Element, GatherShape kShape>
FOVEATE_INLINE void queue_steps(const GatherParams& params,
                                UnitedStorage<Element, kShape>& storage) {
  constexpr int kEach = kStepSlots / kWarpSize,
                kStepsPerTrip = kShape.job == GatherJob::kDifferentiate ? 2 : 4;
  Cursor<UnitedStorage<Element, kShape>::kQueuedSteps> at;
  const auto push = [&](const GatherTask& task, const UnitedSlots::Slot(&slots)[kEach], int flags,
                        bool local) {
    Barrier& queued = storage.queue.claim(at);
    UnitedStep& step = storage.steps[at.stage];
    FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) {
      step.keys[i * kWarpSize + lane_index()] =
          slots[i].users != 0 ? static_cast<int>(slots[i].key) : -1;
      step.users[i * kWarpSize + lane_index()] = slots[i].users;
    }
    __syncwarp();
    if (lane_index() == 0)
      step.task = task, step.flags = flags, step.local = local, queued.arrive();
    at.advance();
  };
  for_each_task<kShape>(params, [&](const GatherTask& task) {
    QueryCopies<kShape>::prefetch(params, task);
    const UnitedSlots list(params, task);
    // Only here is the union's length known.
    const u32 share =
        kShape.has_d_out() ? list.steps() : ceil_div<u32>(list.steps(), params.schedule.splits);
    const u32 begin = task.split * share, end = max(min(begin + share, list.steps()), begin + 1);
    for (u32 first = begin; first < end; first += kStepsPerTrip) {
      UnitedSlots::Slot read[kStepsPerTrip][kEach];
      FOVEATE_UNROLL for (int i = 0; i < kStepsPerTrip * kEach; ++i) {
        read[i / kEach][i % kEach] = list.read(first * kStepSlots + i * kWarpSize + lane_index());
      }
      FOVEATE_UNROLL for (int i = 0; i < kStepsPerTrip; ++i) {
        const u32 step = first + i;
        if (step == end) break;
        list.narrow(step, read[i]);
        push(task, read[i],
             (step == begin ? Step::kFirstOfTask : 0) | (step + 1 == end ? Step::kLastOfTask : 0),
             params.selected.sight.has_local && list.is_near(step * kStepSlots));
      }
    }
  });
  push({}, {}, Step::kStop, false);
}

template <int kColumns>
FOVEATE_INLINE void copy_tile(auto& storage, const RowCopies& copies, auto at) {
  Barrier& loaded = storage.tile_ring.claim(at);
  copies.start<kColumns>(storage.tiles[at.stage]);
  loaded.arrive_after_copies();
}

template <class Element, GatherShape kShape>
FOVEATE_INLINE void load_steps(const GatherParams& params, UnitedStorage<Element, kShape>& storage,
                               int warp) {
  const SelectedKeys& selected = params.selected;
  QueryCopies<kShape> query;
  int batch = 0, key_head = 0;
  storage.for_each_step([&](const UnitedStep& step, bool first, bool, auto& at) {
    if (first) batch = step.task.batch, key_head = selected.key_head(step.task.group);
    const auto rows_of = [&](const JoinedRows& both) {
      const bool local = step.local;
      const i64 stride = local ? both.local.key_stride : both.selected.key_stride;
      const u8* base = local ? both.local.first(batch, key_head) - selected.sight.keys * stride
                             : both.selected.first(batch, key_head);
      return RowCopies(warp, [&](int slot) {
        const int key = step.keys[slot];
        return key < 0 ? zero_row() : base + key * stride;
      });
    };
    const auto [keys, values] = storage.stages_from(at);
    const auto copy_values = [&](auto stage) {
      copy_tile<kShape.value_columns>(storage, rows_of(selected.values), stage);
    };
    if constexpr (kShape.own_values && kShape.has_d_out()) copy_values(values);
    copy_tile<kShape.columns>(storage, rows_of(selected.keys), keys);
    if constexpr (kShape.own_values && !kShape.has_d_out()) copy_values(values);
    query.start(params, storage, warp, step);
  });
}

}  // namespace foveate
