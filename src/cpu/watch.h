// Lets the caller end a long call, through Context::poll.
#pragma once

#include <chrono>
#include <ctime>
#include <utility>

#include "foveate/context.h"

namespace foveate::cpu {

// While it lives, `poll_if_due` on this thread calls the context's `poll`.
class Watch {
 public:
  explicit Watch(const Context& context)
      : context_(context), outer_(std::exchange(current_, context.poll ? this : nullptr)) {}
  ~Watch() { current_ = outer_; }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  static void poll_if_due() {
    if (current_ == nullptr || now() < current_->next_poll_) return;
    current_->context_.poll();
    if (after_poll != nullptr) after_poll();
    current_->next_poll_ = now() + kInterval;
  }

  // Sets up again what this thread's worker needs of the processor: a poll may run any code.
  static inline thread_local void (*after_poll)() = nullptr;

 private:
  // The exact clock is slow beside the shortest tasks.
  static std::chrono::nanoseconds now() {
    timespec time{};
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  }

  static constexpr std::chrono::milliseconds kInterval{100};
  static inline thread_local Watch* current_ = nullptr;

  const Context& context_;
  Watch* outer_;
  std::chrono::nanoseconds next_poll_ = now() + kInterval;
};

}  // namespace foveate::cpu
