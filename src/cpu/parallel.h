// Shares work among threads. Between its items, the caller's thread polls (watch.h). If that or a
// worker throws, no further item is begun, and the exception reaches the caller.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <vector>

#include "kernels/base.h"
#include "src/cpu/watch.h"

namespace foveate::cpu {

// Carries the first exception out of a parallel region.
class Attempts {
 public:
  // Does nothing once any has failed.
  template <class Work>
  void attempt(Work work) {
    if (failed()) return;
    try {
      work();
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  bool failed() const { return failed_.load(std::memory_order_relaxed); }

  void conclude() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
};

// Each thread calls `make_worker()` once, and then the result on items as it becomes free. Items
// are drawn in order and none that is drawn is dropped, so one may wait for an earlier one.
template <class MakeWorker>
void share_items(int threads, i64 items, MakeWorker make_worker) {
  alignas(64) std::atomic<i64> next = 0;
  alignas(64) Attempts attempts;
  // A team that changes its size costs more than threads that find nothing to do.
#pragma omp parallel num_threads(std::max(threads, 1)) if (items > 1)
  attempts.attempt([&] {
    if (next >= items) return;
    auto worker = make_worker();
    for (i64 item = 0; !attempts.failed() && (item = next++) < items; Watch::poll_if_due()) {
      worker(item);
    }
  });
  attempts.conclude();
}

// The same, and after each item its worker's `commit()`, one at a time in the order of the items.
template <class MakeWorker>
void share_in_order(int threads, i64 items, MakeWorker make_worker) {
  threads = std::max(threads, 1);
  std::vector<decltype(make_worker())> workers;
  while (std::ssize(workers) < std::min<i64>(threads, items)) workers.push_back(make_worker());
  Attempts attempts;
#pragma omp parallel for ordered schedule(static, 1) num_threads(threads) if (items > 1)
  for (i64 item = 0; item < items; ++item) {
    auto& worker = workers[item % threads];  // Its last item has been committed.
    attempts.attempt([&] {
      Watch::poll_if_due();
      worker(item);
    });
#pragma omp ordered
    attempts.attempt([&] { worker.commit(); });
  }
  attempts.conclude();
}

}  // namespace foveate::cpu
