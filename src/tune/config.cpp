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
  std::vector<int> Knobs::* worth_trying;
};

// The one list of them. Names, parsing, messages and the tuner's variations follow from it.
constexpr Setting kSettings[] = {
    {"splits", &Config::splits, 1, 512, &Knobs::splits},
    {"tiles", &Config::tiles, 1, 1 << 30, &Knobs::tiles},
    {"group", &Config::group, 1, 1 << 30, &Knobs::group},
    {"maxregs", &Config::max_registers, 96, 255, &Knobs::max_registers},
    {"usage", &Config::register_usage, 1, 10, &Knobs::register_usage}};

std::string list_settings() {
  std::string list;
  for (const Setting& setting : kSettings) {
    const bool last = &setting == std::end(kSettings) - 1;
    list += concat(list.empty() ? "" : (last ? " or " : ", "), setting.name, "=");
  }
  return list;
}

void read_setting(std::string_view text, Config& config) {
  const std::size_t equals = text.find('=');
  const Setting* setting =
      std::ranges::find(kSettings, trimmed(text.substr(0, equals)), &Setting::name);
  if (equals == std::string_view::npos || setting == std::end(kSettings)) {
    throw ValueError(
        concat('"', text, "\" in a configuration must be ", list_settings(), ", with a number"));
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
  for (const Setting& setting : kSettings) {
    for (const int value : knobs.*setting.worth_trying) {
      Config other = config;
      other.*setting.field = value;
      if (other != config && std::ranges::find(found, other) == found.end()) found.push_back(other);
    }
  }
  return found;
}

}  // namespace foveate::tune
