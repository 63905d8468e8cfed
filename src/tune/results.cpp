#include "src/tune/results.h"

#include <mutex>
#include <utility>

#include "src/jit/headers.h"

namespace foveate::tune {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<int, std::shared_ptr<const Results>> by_device;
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
  return registry().by_device[device];
}

void set_results(int device, Results results) {
  const std::lock_guard lock(registry().mutex);
  registry().by_device[device] = shared(std::move(results));
}

std::string kernel_version() { return std::string(jit::embedded_headers().digest).substr(0, 12); }

}  // namespace foveate::tune
