#include "src/cuda/mailbox.h"

#include <pthread.h>

#include <atomic>
#include <mutex>

#include "src/common/text.h"
#include "src/jit/driver.h"

namespace foveate::cuda {
namespace {

std::atomic<FaultReport*> opened = nullptr;

}  // namespace

FaultReport* mailbox(int device) {
  static FaultReport* const report = [&] {
    const jit::DeviceScope scope(device);
    opened = new (jit::allocate_mapped_for_good(sizeof(FaultReport))) FaultReport{};
    // A forked child, such as a data loader's, does not inherit the page.
    pthread_atfork(nullptr, nullptr, [] { opened = nullptr; });
    return opened.load();
  }();
  return report;
}

std::optional<FaultReport> take_report() {
  FaultReport* const report = opened;
  if (report == nullptr) return std::nullopt;
  const std::atomic_ref fault(report->fault);
  if (fault.load() == Fault::kNone) return std::nullopt;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const FaultReport found = *report;
  if (found.fault == Fault::kNone) return std::nullopt;  // Another thread has taken it.
  fault.store(Fault::kNone);
  return found;
}

bool waits_for_faults(const Context& context) {
  if (!switched_on("FOVEATE_DEBUG")) return false;
  const jit::DeviceScope scope(context.device);
  return !jit::Stream(context.stream).is_capturing();
}

void wait_for(const Context& context) {
  const jit::DeviceScope scope(context.device);
  jit::Stream(context.stream).wait();
}

}  // namespace foveate::cuda
