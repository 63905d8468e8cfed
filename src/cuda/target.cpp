#include "src/cuda/target.h"

#include "foveate/error.h"
#include "foveate/tensor.h"
#include "src/common/text.h"
#include "src/jit/driver.h"

namespace foveate::cuda {

constexpr const char* kHopper = "sm_90a";

Target target_of(int device) {
  const jit::DeviceInfo& info = jit::device_info(device);
  if (info.major != 9 || info.minor != 0) {
    throw NotImplementedError(concat("cuda:", device, " has compute capability ", info.major, ".",
                                     info.minor,
                                     " but must have 9.0 (Hopper: H100, H200). The CPU works too"));
  }
  return {kHopper, device, info.multiprocessors, info.cache_bytes};
}

Target target_named(const std::string& arch) {
  if (arch != kHopper) {
    throw ValueError(concat("arch is \"", arch, "\" but must be \"", kHopper, "\""));
  }
  constexpr int kH100Multiprocessors = 132;
  constexpr i64 kH100CacheBytes = 50 << 20;
  return {kHopper, kCpu, kH100Multiprocessors, kH100CacheBytes};
}

void refuse_float32(const char* name, DType dtype) {
  if (dtype != DType::kFloat32) return;
  throw NotImplementedError(concat(name,
                                   " is torch.float32, but on a GPU it must be torch.bfloat16 or "
                                   "torch.float16: cast it, or use torch.autocast"));
}

}  // namespace foveate::cuda
