#include "src/tune/config.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "foveate/error.h"
#include "src/common/text.h"

namespace foveate::tune {
namespace {

struct Setting {
  std::string_view name;
  int Config::* field;
  int least, most;
};

constexpr Setting kSettings[] = {{"splits", &Config::splits, 1, 512},
                                 {"tiles", &Config::tiles, 1, 1 << 30},
                                 {"group", &Config::group, 1, 1 << 30},
                                 {"maxregs", &Config::max_registers, 96, 255},
                                 {"usage", &Config::register_usage, 1, 10}};

void read_setting(std::string_view text, Config& config) {
  const std::size_t equals = text.find('=');
  const Setting* setting =
      std::ranges::find(kSettings, trimmed(text.substr(0, equals)), &Setting::name);
  if (equals == std::string_view::npos || setting == std::end(kSettings)) {
    throw ValueError(concat('"', text,
                            "\" in a configuration must be splits=, tiles=, group=, maxregs= or "
                            "usage=, with a number"));
  }
  const std::string digits(trimmed(text.substr(equals + 1)));
  int value = 0;
  const char* end = digits.data() + digits.size();
  if (std::from_chars(digits.data(), end, value).ptr != end || value < setting->least ||
      value > setting->most) {
    throw ValueError(concat(setting->name, " is ", digits, " but must be from ", setting->least,
                            " to ", setting->most));
  }
  config.*setting->field = value;
}

}  // namespace

std::vector<std::string> Config::compiler_flags() const {
  std::vector<std::string> flags;
  if (max_registers > 0) {
    // Without the second, a kernel's launch bounds would win.
    flags = {concat("--maxrregcount=", max_registers),
             "--ptxas-options=--override-directive-values"};
  }
  if (register_usage > 0) {
    flags.push_back(concat("--ptxas-options=--register-usage-level=", register_usage));
  }
  return flags;
}

Config Config::with_kernel(std::string name) const {
  Config other = *this;
  other.kernel = std::move(name);
  return other;
}

std::string name_of(const Config& config) {
  std::string name = config.kernel;
  for (const Setting& setting : kSettings) {
    if (const int value = config.*setting.field; value != 0) {
      name += concat(name.empty() ? "" : ",", setting.name, "=", value);
    }
  }
  return name;
}

Config config_named(std::string_view name) {
  Config config;
  for (const std::string_view part : split(name, ',')) {
    if (config.kernel.empty() && part.find('=') == std::string_view::npos) {
      config.kernel = part;
    } else {
      read_setting(part, config);
    }
  }
  return config;
}

std::vector<Config> variations_of(const Config& config, const Knobs& knobs) {
  std::vector<Config> found;
  const auto vary = [&](int Config::* field, const std::vector<int>& values) {
    for (const int value : values) {
      Config other = config;
      other.*field = value;
      if (other != config && std::ranges::find(found, other) == found.end()) found.push_back(other);
    }
  };
  vary(&Config::splits, knobs.splits);
  vary(&Config::tiles, knobs.tiles);
  vary(&Config::group, knobs.group);
  vary(&Config::max_registers, knobs.max_registers);
  vary(&Config::register_usage, {2, 8});
  return found;
}

}  // namespace foveate::tune
