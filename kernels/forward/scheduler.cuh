// One warp draws tasks, reads their rows of the plan and queues their steps. It runs ahead, so
// nobody waits for its trips to global memory.
#pragma once

#include "kernels/forward/storage.cuh"

namespace foveate {

template <class Element, ForwardShape kShape>
class Scheduler {
  using Storage = ForwardStorage<Element, kShape>;

 public:
  FOVEATE_INLINE Scheduler(const ForwardParams& params, Storage& storage)
      : params_(params), storage_(storage) {}

  FOVEATE_INLINE void run() {
    for (u32 ticket = blockIdx.x; ticket < params_.schedule.tasks; ticket = next_ticket()) {
      queue_task(ticket);
    }
    push({}, {0, Step::kStop});
  }

 private:
  // Every task draws once, so the last draw wraps the counter to zero for the next launch.
  FOVEATE_INLINE u32 next_ticket() const {
    if (params_.tickets == nullptr) return params_.schedule.tasks;
    u32 drawn = 0;
    if (lane_index() == 0) drawn = atomicInc(params_.tickets, params_.schedule.tasks - 1);
    return gridDim.x + uniform(drawn);
  }

  // Groups of streams follow each other. Within a group, the longest tasks come first.
  FOVEATE_INLINE void queue_task(u32 ticket) {
    const Schedule& schedule = params_.schedule;
    const u32 splits = kShape.packs_and_splits() ? schedule.splits : 1;
    const u32 streams_per_batch = schedule.heads / packed_heads();
    const u32 number = ticket / splits, its_stream = number / schedule.query_tiles;
    const bool last = its_stream >= schedule.last_group;
    const u32 first_stream =
        last ? schedule.last_group : its_stream - its_stream % schedule.streams_per_group;
    const u32 streams = last ? schedule.batches * streams_per_batch - first_stream
                             : min(schedule.streams_per_group, schedule.last_group - first_stream);
    const u32 within = number - first_stream * schedule.query_tiles;
    const u32 stream = first_stream + within % streams, rank = within / streams;

    Task task;
    task.batch = stream / streams_per_batch;
    task.first_head = stream % streams_per_batch * packed_heads();
    task.split = ticket % splits;
    const Plan& plan = params_.plan;
    const int query_tile =
        plan.order == nullptr
            ? schedule.query_tiles - 1 - rank
            : plan.order[plan.tiling.first_row(task.batch, task.first_head) + rank];
    task.first_query = query_tile * kShape.tile_queries();
    if (elected()) {
      Storage::QueryTile::prefetch(params_.query, {task.first_query, task.first_head, task.batch});
    }
    queue_steps(task, query_tile);
  }

  // Last keys first: under most masks they score highest, so the maximum settles early.
  FOVEATE_INLINE void queue_steps(const Task& task, int query_tile) {
    const int keys = params_.schedule.keys;
    // A task without tiles takes one step past the last key, which yields its zeros.
    Step held{keys, Step::kFirstOfTask | Step::kEvaluateMask};
    const StoredBits& stored = params_.stored_bits;
    int slot = (params_.plan.tiling.first_row(task.batch, task.first_head) + query_tile) *
               stored.tiles_per_row;
    const int slots_end = slot + stored.tiles_per_row;
    int others_to_pass = task.split;
    for (int top = params_.plan.tiling.words_per_row() - 1; top >= 0; top -= kWarpSize) {
      const TileWord mine = read_word(task, query_tile, top - lane_index());
      for (u32 lanes = __ballot_sync(kAllLanes, mine.kept != 0); lanes != 0; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        const u32 full = __shfl_sync(kAllLanes, mine.full, lane);
        for (u32 kept = __shfl_sync(kAllLanes, mine.kept, lane); kept != 0;) {
          const int bit = highest_bit(kept);
          kept ^= 1U << bit;
          const int first_key = ((top - lane) * kTilesPerWord + bit) * kShape.tile_keys;
          const bool partial = (full >> bit & 1) == 0;
          int masking = partial || keys - first_key < kShape.tile_keys ? Step::kEvaluateMask : 0;
          if (partial && slot < slots_end) masking = Step::kStoredBits | slot++ << Step::kFlagBits;
          if constexpr (kShape.packs_and_splits()) {  // Splits take the kept tiles in turn.
            if (others_to_pass-- > 0) continue;
            others_to_pass = params_.schedule.splits - 1;
          }
          const bool first = held.first_key == keys;
          if (!first) push(task, held);
          held = {first_key, (first ? Step::kFirstOfTask : 0) | masking};
        }
      }
    }
    held.flags |= Step::kLastOfTask;
    push(task, held);
  }

  FOVEATE_INLINE TileWord read_word(const Task& task, int query_tile, int index) const {
    if (index < 0) return {};
    return params_.plan.word(task.batch, task.first_head, packed_heads(), query_tile, index);
  }

  FOVEATE_INLINE int packed_heads() const {
    return kShape.packs_and_splits() ? params_.schedule.packed_heads : 1;
  }

  FOVEATE_INLINE void push(const Task& task, Step step) {
    if (lane_index() == 0) {
      Barrier& queued = storage_.queue_ring.claim(at_);
      storage_.queued_tasks[at_.stage] = task;
      storage_.queued_steps[at_.stage] = step;
      queued.arrive();
    }
    __syncwarp();
    at_.advance();
  }

  const ForwardParams& params_;
  Storage& storage_;
  Cursor<kQueueLength> at_;
};

}  // namespace foveate
