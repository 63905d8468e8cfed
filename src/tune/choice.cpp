#include "src/tune/choice.h"

#include <algorithm>
#include <bit>
#include <iomanip>
#include <memory>
#include <mutex>
#include <utility>

#include "foveate/error.h"
#include "src/common/text.h"

namespace foveate::tune {
namespace {

using Results = std::map<std::string, std::string>;

struct Registry {
  std::mutex mutex;
  std::map<int, std::shared_ptr<const Results>> by_device;
};

Registry& registry() {
  static auto& instance = *new Registry;
  return instance;
}

std::shared_ptr<const Results> results_of(int device) {
  const std::lock_guard lock(registry().mutex);
  return registry().by_device[device];
}

std::string whole(const Key& key, const std::string& start) {
  return key.costly_end ? start + key.costly_end() : start;
}

// Empty if there is none.
std::string stored_for(int device, const Key& key) {
  const auto results = results_of(device);
  if (results == nullptr) return {};
  const std::string start = key.start();
  const auto first = results->lower_bound(start);
  if (first == results->end() || !first->first.starts_with(start)) return {};
  const auto found = results->find(whole(key, start));
  return found == results->end() ? "" : found->second;
}

Job job_for(std::string key, const Config& config, const Alternatives& others) {
  Job job{std::move(key), name_of(config), {}, {}, {}};
  const auto name_all = [&](const std::vector<std::string>& kernels, std::vector<std::string>& to) {
    for (const std::string& kernel : kernels) to.push_back(name_of(config.with_kernel(kernel)));
  };
  name_all(others.kernels, job.candidates);
  name_all(others.smaller, job.smaller);
  name_all(others.neighbours, job.variations);
  for (const Config& variation : variations_of(config, others.knobs)) {
    job.variations.push_back(name_of(variation));
  }
  return job;
}

}  // namespace

void set_results(int device, Results results) {
  const std::lock_guard lock(registry().mutex);
  registry().by_device[device] =
      results.empty() ? nullptr : std::make_shared<Results>(std::move(results));
}

Choice choose(const Context& context, int device, std::string_view pinned, const Key& key,
              const std::function<std::string(const Config&)>& build,
              const std::function<Alternatives(const Config&)>& alternatives) {
  const auto built = [&](std::string_view name, std::string why) {
    const Config config = config_named(name);
    return Choice{config.with_kernel(build(config)), std::move(why)};
  };
  if (!pinned.empty()) return built(pinned, "pinned");
  Steering* steering = context.steering;
  if (steering != nullptr && !steering->uses_results) {
    return built({}, "the rules' choice, since deterministic mode ignores timings");
  }
  if (steering != nullptr && !steering->trial_key.empty() &&
      steering->trial_key == whole(key, key.start())) {
    Choice choice = built(steering->trial, "on trial");
    if (steering->surveys) {
      steering->jobs.push_back(
          job_for(steering->trial_key, choice.config, alternatives(choice.config)));
    }
    return choice;
  }
  if (const std::string stored = stored_for(device, key); !stored.empty()) {
    try {
      return built(stored, "tuned");
    } catch (const ValueError&) {
      return built(
          {}, concat("the rules' choice, since the tuned ", stored, " does not suit this call"));
    }
  }
  if (!is_survey(context)) return built({}, "the rules' choice");
  // Not even the default is built, so that the tuner can go on without it.
  if (steering->trial_key.empty()) {
    steering->jobs.push_back(job_for(whole(key, key.start()), {}, alternatives({})));
  }
  return {};
}

std::uint64_t bucket_of(std::int64_t size) {
  return std::bit_ceil(static_cast<std::uint64_t>(size));
}

// FNV-1a.
std::string digest_of(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
  return concat(std::hex, std::setw(12), std::setfill('0'), hash >> 16);
}

}  // namespace foveate::tune
