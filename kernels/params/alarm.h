// How a kernel reports a fault that lies in a tensor's values.
#pragma once

#include "kernels/base.h"

namespace foveate {

enum class Fault : u16 {
  kNone,
  kBlockCount,  // At a row of blocks.
  kBlockIndex,  // At a row of blocks and a slot.
  kPage,        // At a request and an entry of its table.
  kLength,      // These three are at a request.
  kQueryStart,
  kQueryCount,
  kMaskIndex,
  kScoreIndex,
  kScale,  // At 0 for the keys or 1 for the values, and a head.
  kSlot,   // At a token.
  kNarrowedKeys,
  kRequirement  // At the number of its message.
};

enum class Caller : u16 {
  kFlexAttention,
  kPagedAttention,
  kCreateBlockMask,
  kIndexer,
  kAppendToCache,
  kMlaDecode,
  kOther
};

struct alignas(16) FaultReport {
  Fault fault;
  Caller caller;
  int row, column, value;
};

struct Alarm {
  FaultReport* report = nullptr;  // In the host's memory. If null, nobody listens.
  Caller caller{};

  FOVEATE_INLINE void raise(Fault fault, i64 row = 0, i64 column = 0, i64 value = 0) const {
    if (report == nullptr) return;
    const auto narrow = [](i64 wide) {
      return static_cast<int>(lesser<i64>(greater<i64>(wide, -0x80000000L), 0x7fffffff));
    };
#ifdef __CUDACC_RTC__
    // One store, so that the host sees all of a report or nothing.
    asm volatile("st.volatile.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(report),
                 "r"(static_cast<u32>(fault) | static_cast<u32>(caller) << 16), "r"(narrow(row)),
                 "r"(narrow(column)), "r"(narrow(value))
                 : "memory");
#else
    // Several threads may find one. The first writes the rest.
    Fault none = Fault::kNone;
    if (!__atomic_compare_exchange(&report->fault, &none, &fault, false, __ATOMIC_RELAXED,
                                   __ATOMIC_RELAXED)) {
      return;
    }
    report->caller = caller;
    report->row = narrow(row), report->column = narrow(column), report->value = narrow(value);
#endif
  }
};

// Raises `fault` if one of the words is positive, as an int32 or as a float.
struct AnyPositiveParams {
  const int* words;
  i64 count;
  Alarm alarm;
  Fault fault;
  int row;

  // Takes the items `first`, `first + step`, ...
  FOVEATE_INLINE void search(i64 first, i64 step) const {
    for (i64 at = first; at < count; at += step) {
      if (words[at] > 0) return alarm.raise(fault, row);
    }
  }
};

}  // namespace foveate
