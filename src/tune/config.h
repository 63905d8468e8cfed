// One way to run a launch. Its name is its identity: for duplicates, for pinning and on disk.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace foveate::tune {

// What is 0 or empty is left to the rules.
struct Config {
  std::string kernel{};  // The constants that are compiled in. Each operation has its own names.
  int splits = 0;        // Of a task, among thread blocks.
  int tiles = 0;         // For each thread block. By default there is one block to each place.
  int group = 0;         // Heads of keys whose tasks are mixed.
  int max_registers = 0, register_usage = 0;  // These go to the compiler alone.

  bool operator==(const Config&) const = default;

  std::vector<std::string> compiler_flags() const;
  Config with_kernel(std::string name) const;
};

// Such as "128x128-s2-regs,tiles=4,usage=8".
std::string name_of(const Config& config);
Config config_named(std::string_view name);

// The values that are worth a try.
struct Knobs {
  std::vector<int> splits{}, tiles{}, group{}, max_registers{}, register_usage{2, 8};
};

// Each differs from `config` in one setting.
std::vector<Config> variations_of(const Config& config, const Knobs& knobs);

}  // namespace foveate::tune
