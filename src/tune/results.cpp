#include "src/tune/results.h"

#include <mutex>
#include <utility>

#include "foveate/tensor.h"
#include "src/jit/driver.h"
#include "src/jit/headers.h"
#include "src/tune/table.h"

namespace foveate::tune {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<int, std::shared_ptr<const Results>> by_device;
  bool reads_table = true;
};

Registry& registry() {
  static auto& instance = *new Registry;
  return instance;
}

std::shared_ptr<const Results> shared(Results results) {
  return results.empty() ? nullptr : std::make_shared<Results>(std::move(results));
}

}  // namespace

std::shared_ptr<const Results> results_of(int device) {
  const std::lock_guard lock(registry().mutex);
  const auto [entry, is_new] = registry().by_device.try_emplace(device);
  if (is_new && device != kCpu && registry().reads_table) {
    entry->second = shared(read_table(jit::device_info(device).name));
  }
  return entry->second;
}

void start_without_results() {
  const std::lock_guard lock(registry().mutex);
  registry().reads_table = false;
}

void set_results(int device, Results results) {
  const std::lock_guard lock(registry().mutex);
  registry().by_device[device] = shared(std::move(results));
}

std::string kernel_version() { return std::string(jit::embedded_headers().digest).substr(0, 12); }

}  // namespace foveate::tune
