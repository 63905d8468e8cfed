#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <vector>

#include "kernels/base.h"

namespace foveate::cpu {

// Each thread calls `make_worker()` once, and then the result on items as it becomes free.
template <class MakeWorker>
void share_items(int threads, i64 items, MakeWorker make_worker) {
  std::atomic<i64> next = 0;
  std::exception_ptr failure;
  // A team that changes its size costs more than threads that find nothing to do.
#pragma omp parallel num_threads(std::max(threads, 1)) if (items > 1)
  try {
    if (i64 item = next++; item < items) {
      auto worker = make_worker();
      for (; item < items; item = next++) worker(item);
    }
  } catch (...) {
#pragma omp critical(foveate_failure)
    failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

// The same, and after each item its worker's `commit()`, one at a time in the order of the items.
// Only `make_worker` may throw.
template <class MakeWorker>
void share_in_order(int threads, i64 items, MakeWorker make_worker) {
  threads = std::max(threads, 1);
  std::vector<decltype(make_worker())> workers;
  while (std::ssize(workers) < std::min<i64>(threads, items)) workers.push_back(make_worker());
#pragma omp parallel for ordered schedule(static, 1) num_threads(threads) if (items > 1)
  for (i64 item = 0; item < items; ++item) {
    auto& worker = workers[item % threads];  // Its last item has been committed.
    worker(item);
#pragma omp ordered
    worker.commit();
  }
}

}  // namespace foveate::cpu
