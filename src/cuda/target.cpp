#include "src/cuda/target.h"

#include "foveate/error.h"
#include "src/common/text.h"
#include "src/jit/driver.h"

namespace foveate::cuda {
namespace {

constexpr const char* kHopper = "sm_90a";

// A card of each architecture, for compiling without one.
struct Card {
  std::string_view arch;
  int multiprocessors, cache_mib, shared_kib;
};
constexpr Card kCards[] = {{"sm_80", 108, 40, 163},   {"sm_86", 82, 6, 99},
                           {"sm_89", 128, 72, 99},    {kHopper, 132, 50, 227},
                           {"sm_100", 148, 126, 227}, {"sm_120", 170, 96, 99}};

const Card& card_named(std::string_view arch, const char* argument, const char* also = "") {
  const Card* card = std::ranges::find(kCards, arch, &Card::arch);
  if (card != std::end(kCards)) return *card;
  std::vector<std::string_view> names(std::size(kCards));
  std::ranges::transform(kCards, names.begin(), &Card::arch);
  throw ValueError(
      concat(argument, " is \"", arch, "\" but must be one of ", also, join(names, ", ")));
}

// With an architecture's name, blocks get no more shared memory than they would there.
Target as_set(Target target) {
  constexpr const char* kSetting = "FOVEATE_PORTABLE";
  if (!switched_on(kSetting)) return target;
  target.hopper = false;
  if (const std::string_view value = environment(kSetting); value != "1") {
    target.shared_bytes =
        std::min(target.shared_bytes, card_named(value, kSetting, "0, 1, ").shared_kib << 10);
  }
  return target;
}

}  // namespace

Target target_of(int device) {
  const jit::DeviceInfo& info = jit::device_info(device);
  if (info.major < 8) {
    throw NotImplementedError(concat("cuda:", device, " has compute capability ", info.major, ".",
                                     info.minor, " but must have 8.0 or later. The CPU works too"));
  }
  const bool hopper = info.major == 9 && info.minor == 0;
  return as_set({hopper ? kHopper : concat("sm_", info.major, info.minor), device,
                 info.multiprocessors, info.cache_bytes, info.shared_bytes, hopper});
}

Target target_named(const std::string& arch) {
  const Card& card = card_named(arch, "arch");
  return as_set({arch, kCpu, card.multiprocessors, i64{card.cache_mib} << 20, card.shared_kib << 10,
                 arch == kHopper});
}

}  // namespace foveate::cuda
