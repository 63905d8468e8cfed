#include "src/cuda/prepare.h"

#include "src/common/text.h"
#include "src/cuda/shapes.h"

namespace foveate::cuda {
namespace {

std::string_view part_of(const std::string& pin, bool backward) {
  std::string_view found;
  for (const std::string_view part : split(pin, ';')) {
    if (names_backward(part) != backward) continue;
    if (!found.empty()) {
      throw ValueError(concat(R"(kernel_options["config"] is ")", pin,
                              "\" but must pin each pass once at most"));
    }
    found = part;
  }
  return found;
}

}  // namespace

std::string_view pinned_for(const ForwardProblem& problem) {
  return part_of(problem.config, false);
}
std::string_view pinned_for(const BackwardProblem& problem) {
  return part_of(problem.config, true);
}

}  // namespace foveate::cuda
