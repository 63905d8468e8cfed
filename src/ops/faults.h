#pragma once

#include "foveate/faults.h"
#include "kernels/params/alarm.h"

namespace foveate {

// Where one call's kernels report what is wrong with its tensors' values.
class Faults {
 public:
  Faults(const Context& context, Caller caller) : context_(context), caller_(caller) {}
  Faults(const Faults&) = delete;
  Faults& operator=(const Faults&) = delete;

  Alarm alarm();
  // On the CPU, and under FOVEATE_DEBUG.
  bool raises_at_once() const;
  // If it does, throws what the work so far has found.
  void raise() const;

 private:
  const Context& context_;
  Caller caller_;
  FaultReport own_{};
};

}  // namespace foveate
