// The tile schedulers for selected attention. Each step says which of its columns' runs each run of
// its rows has picked.
#pragma once

#include "kernels/selected/chosen_tiles.cuh"
#include "kernels/walk/scheduler.cuh"

namespace foveate {

FOVEATE_INLINE int flags_for(bool first, bool last) {
  return (first ? Step::kFirstOfTask : 0) | (last ? Step::kLastOfTask : 0);
}

// A task is some neighbouring queries, one to each lane, and its steps the union of their tiles.
template <int kQueries, int kBundleRows, int kRunKeys, class Queue, class Begin>
FOVEATE_INLINE void walk_unions(const Walk& walk, const Lists& lists, Queue& queue, Begin begin) {
  typename Queue::At at;
  for (u32 ticket = blockIdx.x; ticket < walk.schedule.tasks;
       ticket = draw_ticket<WalkShape{}>(walk)) {
    const u32 tiles = walk.schedule.query_tiles, stream = ticket / tiles;
    const int first_query = (tiles - 1 - ticket % tiles) * kQueries;
    const Task task{static_cast<int>(stream / lists.groups),
                    static_cast<int>(stream % lists.groups), first_query * kBundleRows,
                    Task::kWhole};
    if (!begin(task)) continue;
    ChosenTiles own(lists, task.batch, task.first_head,
                    lane_index() < kQueries ? first_query + lane_index() : lists.sets.queries,
                    kRunKeys);
    int lowest = __reduce_min_sync(kAllLanes, own.tile);
    for (bool first = true; first || lowest != own.kNone; first = false) {
      int start = walk.schedule.keys;
      u32 picks = 0;
#pragma unroll 1
      for (int run = 0; run < Queue::kRuns && lowest != own.kNone; ++run) {
        if (lane_index() == run) start = lowest * kRunKeys;
        if (own.tile == lowest) {
          picks |= u32{(own.strips & ~Chooser::kCut) != 0} << run | (own.strips & Chooser::kCut);
          own.advance(lists, kRunKeys);
        }
        lowest = __reduce_min_sync(kAllLanes, own.tile);
      }
      queue.push(at, task, flags_for(first, lowest == own.kNone), start, picks);
    }
  }
  queue.push(at, {}, Step::kStop, 0);
}

// Calls `visit(tile, how many of its choosers are done, the lane's)` for kAtOnce of them at a time.
// A missing one is the query past the end.
template <int kAtOnce, class Begin, class Visit>
FOVEATE_INLINE void visit_choosers(const Lists& lists, Begin begin, Visit visit) {
  const Choosers& choosers = lists.choosers;
  const u32 tasks = choosers.counts->tasks;
  for (u32 ticket = blockIdx.x; ticket < tasks;) {
    const ChosenTile tile = choosers.tasks[ticket];
    const auto chooser = [&](u32 done) {
      const bool exists = lane_index() < kAtOnce && done + lane_index() < tile.count;
      return exists ? choosers.entries[tile.first + done + lane_index()]
                    : Chooser{lists.sets.queries, 0};
    };
    Chooser next = chooser(0);
    begin(tile);
    for (u32 done = 0; done < tile.count; done += kAtOnce) {
      const Chooser own = next;
      next = chooser(done + kAtOnce);
      // The ticket is then there when the queue has room.
      const bool last = done + kAtOnce >= tile.count;
      if (last && lane_index() == 0) ticket = gridDim.x + atomicAdd(&choosers.counts->drawn, 1);
      visit(tile, done, own);
    }
    ticket = uniform(ticket);
  }
}

// Backward, a task is a tile of keys, and its steps' columns are its choosers' bundles.
template <int kTileKeys, int kBundleRows, class Queue, class Begin>
FOVEATE_INLINE void walk_choosers(const Lists& lists, Queue& queue, Begin begin) {
  typename Queue::At at;
  const auto task_of = [](const ChosenTile& tile) {
    return Task{tile.batch, tile.group, tile.tile * kTileKeys, tile.chunk};
  };
  visit_choosers<Queue::kRuns>(
      lists, [&](const ChosenTile& tile) { begin(task_of(tile)); },
      [&](const ChosenTile& tile, u32 done, Chooser own) {
        u32 picks = __any_sync(kAllLanes, own.strips & Chooser::kCut) ? Chooser::kCut : 0;
#pragma unroll 1
        for (int strip = 0; strip < kTileKeys / kWarpRows; ++strip) {
          const u32 runs = __ballot_sync(kAllLanes, own.strips >> strip & 1);
          if (lane_index() == strip) picks |= runs;
        }
        queue.push(at, task_of(tile), flags_for(done == 0, done + Queue::kRuns >= tile.count),
                   own.query * kBundleRows, picks);
      });
  queue.push(at, {}, Step::kStop, 0);
}

// Forward, the choosers' bundles are the rows, so each step is a task of its own. Its results go to
// the rows that their entries stand for. A lane calls `meet(task, query)` for each real chooser.
template <int kQueries, int kBundleRows, int kTileKeys, class Queue, class Meet>
FOVEATE_INLINE void gather_choosers(const Lists& lists, Queue& queue, Meet meet) {
  typename Queue::At at;
  visit_choosers<kQueries>(
      lists, [](const ChosenTile&) {},
      [&](const ChosenTile& tile, u32 done, Chooser own) {
        const Task task{tile.batch, tile.group, static_cast<int>((tile.first + done) * kBundleRows),
                        0};
        if (own.query < lists.sets.queries) meet(task, own.query);
        queue.push(at, task, flags_for(true, true), tile.tile * kTileKeys,
                   (own.strips & Chooser::kCut) | own.query << 1 | u32{(own.strips & 1) != 0});
      });
  queue.push(at, {}, Step::kStop, 0);
}

}  // namespace foveate
