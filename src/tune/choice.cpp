#include "src/tune/choice.h"

#include <bit>
#include <iomanip>
#include <utility>

#include "foveate/error.h"
#include "src/common/hash.h"
#include "src/common/text.h"

namespace foveate::tune {
namespace {

// Empty if there is none.
std::string stored_for(const Guidance& guidance, const std::string& key) {
  if (guidance.results == nullptr) return {};
  const auto found = guidance.results->find(key);
  return found == guidance.results->end() ? "" : found->second;
}

bool is_on_trial(const Guidance& guidance, const std::string& key) {
  return guidance.tuner != nullptr && guidance.tuner->trial_key == key;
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

Guidance::Guidance(Steering* steering, int device, bool deterministic)
    : uses_results(!deterministic && (steering == nullptr || steering->uses_results)) {
  if (!uses_results) return;
  results = results_of(device);
  if (steering != nullptr && (steering->surveys || !steering->trial_key.empty())) tuner = steering;
}

std::string choose(const Guidance& guidance, std::string_view pinned, const std::string& key,
                   const std::function<void(const Config&)>& build) {
  const auto built = [&](std::string_view name, std::string why) {
    build(config_named(name));
    return why;
  };
  if (!pinned.empty()) return built(pinned, "pinned");
  if (!guidance.uses_results) {
    return built({}, "the rules' choice, since deterministic mode ignores timings");
  }
  if (is_on_trial(guidance, key)) return built(guidance.tuner->trial, "on trial");
  const std::string stored = stored_for(guidance, key);
  if (stored.empty()) return built({}, "the rules' choice");
  try {
    return built(stored, "tuned");
  } catch (const ValueError&) {
    return built({},
                 concat("the rules' choice, since the tuned ", stored, " does not suit this call"));
  }
}

void add_job(const Guidance& guidance, const std::string& key, const std::function<Config()>& built,
             const std::function<Alternatives(const Config&)>& alternatives) {
  if (guidance.tuner == nullptr) return;
  const bool untuned = guidance.tuner->trial_key.empty() && stored_for(guidance, key).empty();
  if (!untuned && !is_on_trial(guidance, key)) return;
  // At first not even the default is built, so that the tuner can go on without it.
  const Config config = untuned ? Config{} : built();
  guidance.tuner->jobs.push_back(job_for(key, config, alternatives(config)));
}

std::uint64_t bucket_of(std::int64_t size) {
  return std::bit_ceil(static_cast<std::uint64_t>(size));
}

std::string digest_of(std::string_view text) {
  return concat(std::hex, std::setw(12), std::setfill('0'), hash_bytes(text) >> 16);
}

}  // namespace foveate::tune
