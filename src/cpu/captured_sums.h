// One thread's additions to the gradients of captured tensors.
#pragma once

#include <atomic>
#include <vector>

#include "kernels/params/backward.h"

namespace foveate::cpu {

// Additions to the same entry mostly meet in a small cache. Flushed after every task, it makes the
// same additions whichever thread runs that task.
class CapturedSums {
 public:
  explicit CapturedSums(SharedSums to) : to_(to), cache_(to.count > 0 ? kEntries : 0) {}

  void add(i64 offset, float amount) {
    Entry& entry = cache_[offset % kEntries];
    if (entry.offset != offset) send(entry);
    entry.offset = offset;
    entry.sum += amount;
  }

  void flush() {
    for (Entry& entry : cache_) send(entry);
  }

 private:
  static constexpr int kEntries = 1021;  // A prime, so that no usual stride maps to one entry.
  struct Entry {
    i64 offset = 0;
    double sum = 0;
  };

  void send(Entry& entry) const {
    const auto amount = static_cast<float>(entry.sum);
    entry.sum = 0;
    if (!ExactSum::holds(amount)) {
      std::atomic_ref(to_.values[entry.offset]) += amount;
      return;
    }
    to_.exact[entry.offset].add(amount, [](i64& limb, i64 part) {
      std::atomic_ref(limb).fetch_add(part, std::memory_order_relaxed);
    });
  }

  SharedSums to_;
  std::vector<Entry> cache_;
};

}  // namespace foveate::cpu
