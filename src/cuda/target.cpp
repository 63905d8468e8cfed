#include "src/cuda/target.h"

#include <utility>

#include "foveate/context.h"
#include "foveate/error.h"
#include "src/common/memo.h"
#include "src/common/text.h"
#include "src/jit/driver.h"
#include "src/jit/nvrtc.h"

namespace foveate::cuda {
namespace {

constexpr const char* kHopper = "sm_90a";

// A card of each architecture, for compiling without one.
struct Card {
  std::string_view arch;
  int capability, multiprocessors, cache_mib, shared_kib;
};
constexpr Card kCards[] = {{"sm_80", 80, 108, 40, 163},    {"sm_86", 86, 82, 6, 99},
                           {"sm_89", 89, 128, 72, 99},     {kHopper, 90, 132, 50, 227},
                           {"sm_100", 100, 148, 126, 227}, {"sm_103", 103, 148, 126, 227},
                           {"sm_120", 120, 170, 96, 99},   {"sm_121", 121, 48, 24, 99}};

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
  target.portable_only = true;
  if (const std::string_view value = environment(kSetting); value != "1") {
    target.shared_bytes =
        std::min(target.shared_bytes, card_named(value, kSetting, "0, 1, ").shared_kib << 10);
  }
  return target;
}

std::string arch_for(int capability, std::string_view card) {
  if (capability == 90) return kHopper;
  if (const int known = jit::capability_for(capability, jit::nvrtc_capabilities()); known != 0) {
    return concat("sm_", known);
  }
  throw NotImplementedError(concat(card, " has compute capability ", capability / 10, ".",
                                   capability % 10, ", for which NVRTC ", nvrtc_version(),
                                   " cannot compile. Install a PyTorch built for a newer CUDA"));
}

Target query_target(int device) {
  const jit::DeviceInfo& info = jit::device_info(device);
  if (info.major < 8) {
    throw NotImplementedError(concat("cuda:", device, " has compute capability ", info.major, ".",
                                     info.minor, " but must have 8.0 or later. The CPU works too"));
  }
  jit::check_nvrtc_suits_driver();
  const std::string arch = arch_for(10 * info.major + info.minor, concat("cuda:", device));
  return {arch, device, info.multiprocessors, info.cache_bytes, info.shared_bytes};
}

const Target& whole_device(int device) {
  static auto& targets = *new Memo<int, Target>;
  return targets.get(device, [&] { return query_target(device); });
}

}  // namespace

Target target_of(int device, void* stream) {
  Target target = whole_device(device);
  if (const int share = jit::Stream(stream).green_multiprocessors(); share > 0) {
    target.multiprocessors = share;
    target.green = true;
  }
  return as_set(std::move(target));
}

Target target_named(const std::string& arch) {
  const Card& card = card_named(arch, "arch");
  return as_set({arch_for(card.capability, arch), kCpu, card.multiprocessors,
                 i64{card.cache_mib} << 20, card.shared_kib << 10});
}

}  // namespace foveate::cuda
