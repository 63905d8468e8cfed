// Which configuration a launch gets: a pinned one, one on trial, a tuned one, or the rules'. The
// tuner itself times whole calls, from outside, and steers them through their context.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "foveate/context.h"
#include "src/tune/config.h"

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
  // A survey runs nothing. It compiles the launch on trial or, without one, those not yet tuned.
  bool surveys = false;
  std::vector<Job> jobs{};
};

inline bool is_survey(const Context& context) {
  return context.steering != nullptr && context.steering->surveys;
}

// Replaces a device's results: the name of a configuration for each key.
void set_results(int device, std::map<std::string, std::string> results);

// Both are asked for only if needed, since most processes have no results.
struct Key {
  std::function<std::string()> start;
  std::function<std::string()> costly_end{};
};

struct Choice {
  Config config;  // With the kernel that was built.
  std::string why;
};

// `build(config)` compiles and loads it, and names its kernel. It throws a ValueError if the call
// cannot use it, and is then asked again if that was a stored result.
Choice choose(const Context& context, int device, std::string_view pinned, const Key& key,
              const std::function<std::string(const Config&)>& build,
              const std::function<Alternatives(const Config&)>& alternatives);

// Sizes share a result up to the next power of two.
std::uint64_t bucket_of(std::int64_t size);

// The same on every machine.
std::string digest_of(std::string_view text);

}  // namespace foveate::tune
