// The sums that become the keys' and values' gradients, with the same bits for any thread count.
//
// A task is a tile of queries. The tasks that share a head of keys are dealt out to a few chains,
// each with sums of its own, which are added at the end. A chain's tasks may run side by side, but
// add to any one tile of keys in their order.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "src/cpu/backward_products.h"

namespace foveate::cpu {

class KeySums {
 public:
  // What one thread works on.
  struct Task {
    i64 chain = -1;
    int batch = 0, head = 0, query_tile = 0;
    std::vector<u32> turns;  // For each of its steps.
  };

  KeySums(const Attention& call, const Backward& backward, const Plan& plan, int lanes);

  i64 count_tasks() const { return streams_ * tasks_per_stream_; }
  // To be called once for each task, which must then be run to its end. A thread keeps to its
  // chain, whose keys it has in its cache.
  void draw(Task& task);

  // Calls `add(KeyGradients)` when all earlier tasks have.
  template <class Add>
  void in_turn(const Task& task, int step, int first_key, Add add) {
    const u32 turn = task.turns[step];
    std::atomic<u32>& done = tile_of(task.chain, first_key).done;
    for (u32 seen = done; seen != turn; seen = done) done.wait(seen);
    if (turn == 0) clear(task.chain, first_key);
    add(sums_of(task.chain, first_key));
    done = turn + 1;
    done.notify_all();
  }

  void write_gradients(int threads);

 private:
  struct Chain {
    std::mutex mutex;
    i64 drawn = 0;
  };
  struct Tile {
    u32 promised = 0;
    std::atomic<u32> done = 0;
  };

  bool draw_from_chain(Task& task);
  Tile& tile_of(i64 chain, int first_key);
  KeyGradients sums_of(i64 chain, int first_key) const;
  void clear(i64 chain, int first_key) const;
  void write_tile(i64 stream, int first_key);

  const Attention& call_;
  const Backward& backward_;
  const Plan& plan_;
  i64 streams_, tasks_per_stream_, chains_per_stream_, padded_keys_;
  int key_width_, value_width_;
  std::vector<Chain> chains_;
  std::vector<Tile> tiles_;
  Buffer<float> sums_;
  std::atomic<i64> begun_chains_ = 0;
};

}  // namespace foveate::cpu
