#include "src/jit/binary.h"

#include <regex>

namespace foveate::jit {

Resources resources_of(const Binary& binary, const std::string& kernel) {
  const std::regex report("Function properties for " + kernel +
                          R"(\n.* (\d+) bytes spill stores.*\n.*Used (\d+) registers)");
  std::smatch found;
  if (!std::regex_search(binary.log, found, report)) return {};
  return {std::stoi(found[2]), std::stoi(found[1]),
          binary.log.find("are serialized") != std::string::npos};
}

}  // namespace foveate::jit
