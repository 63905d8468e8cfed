// Which configuration a launch gets: a pinned one, one on trial, a tuned one, or the rules'. The
// tuner itself times whole calls, from outside, and steers them through their context.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "foveate/context.h"
#include "src/tune/config.h"
#include "src/tune/results.h"

namespace foveate::tune {

// What can be tried in place of a configuration. All of it fits on the chip.
struct Alternatives {
  std::vector<std::string> kernels{};
  std::vector<std::string> smaller{};     // In case all of those fail.
  std::vector<std::string> neighbours{};  // Kernels that differ in one of several launches.
  Knobs knobs{};
};

// A launch that a survey met. Configurations are named in full.
struct Job {
  std::string key, config;
  std::vector<std::string> candidates, smaller, variations;
};

struct Steering {
  bool uses_results = true;
  std::string trial_key{}, trial{};
  // A survey runs nothing. It compiles the launch on trial or, without one, lists those not tuned.
  bool surveys = false;
  std::vector<Job> jobs{};
};

inline bool is_survey(const Context& context) {
  return context.steering != nullptr && context.steering->surveys;
}

// What has a say in a call's configuration, beside a pin and the rules.
struct Guidance {
  // Configurations round differently, so a deterministic call heeds no timing.
  Guidance(Steering* steering, int device, bool deterministic);

  bool uses_results;
  std::shared_ptr<const Results> results;  // Null if there are none to use.
  Steering* tuner = nullptr;               // In a trial or a survey.

  bool operator==(const Guidance&) const = default;

  // Most processes have no results, and never make a key.
  bool needs_key() const { return results != nullptr || tuner != nullptr; }
};

struct Choice {
  Config config;  // With the kernel that was built.
  std::string why_config;
};

// Builds the configuration that applies, and says why it does. `build` throws a ValueError if the
// call cannot use it, and is then called again if that was a stored result.
std::string choose(const Guidance& guidance, std::string_view pinned, const std::string& key,
                   const std::function<void(const Config&)>& build);

// In a survey, adds the launch if it is on trial, or if none is and it has no result. `built`
// makes its choice.
void add_job(const Guidance& guidance, const std::string& key, const std::function<Config()>& built,
             const std::function<Alternatives(const Config&)>& alternatives);

// Sizes share a result up to the next power of two.
std::uint64_t bucket_of(std::int64_t size);

// The same on every machine.
std::string digest_of(std::string_view text);

}  // namespace foveate::tune
