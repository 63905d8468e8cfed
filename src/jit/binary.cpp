#include "src/jit/binary.h"

namespace foveate::jit {

Resources resources_of(const Binary& binary, const std::string& kernel) {
  const std::string& log = binary.log;
  const std::size_t report = log.find("Function properties for " + kernel + "\n");
  const std::size_t spills = log.find(" bytes spill stores", report);
  const std::size_t registers = log.find(" registers", spills);
  if (registers == std::string::npos) return {};
  const auto number_before = [&](std::size_t end) {
    return std::stoi(log.substr(log.rfind(' ', end - 1)));
  };
  return {number_before(registers), number_before(spills),
          log.find("are serialized") != std::string::npos};
}

}  // namespace foveate::jit
