#include "src/cuda/family.h"

#include <algorithm>
#include <array>

#include "src/cuda/hopper/family.h"
#include "src/cuda/portable/family.h"

namespace foveate::cuda {

const Family& family_for(const Target& target, const Demands& demands) {
  // The only list of them, fastest first. The last supports everything.
  static const std::array families{hopper::family(), portable::family()};
  if (target.portable_only) return families.back();
  return *std::ranges::find_if(families, [&](const Family& family) {
    return family.supports(target, demands) &&
           (demands.gather == nullptr || family.gather.takes(*demands.gather, demands.job));
  });
}

}  // namespace foveate::cuda
