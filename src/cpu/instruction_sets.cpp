#include <algorithm>
#include <vector>

#include "foveate/context.h"
#include "src/cpu/x86/amx.h"

namespace foveate {
namespace {

std::vector<const cpu::VectorKernels*> detect() {
  std::vector<const cpu::VectorKernels*> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    const auto with_pairs = [](const char* name, const cpu::PairKernels& pairs) {
      cpu::VectorKernels kernels = cpu::avx512_kernels;
      kernels.name = name, kernels.pairs = &pairs;
      return kernels;
    };
    static const auto amx = with_pairs("amx", cpu::amx_pairs);
    static const auto bf16 = with_pairs("avx512_bf16", cpu::avx512_bf16_pairs);
    found.push_back(&cpu::avx512_kernels);
    if (__builtin_cpu_supports("avx512bf16")) {
      // Intel's vector units multiply pairs more slowly than fp32.
      found.insert(__builtin_cpu_is("amd") ? found.begin() : found.end(), &bf16);
      if (cpu::amx::request()) found.insert(found.begin(), &amx);
    }
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back(&cpu::avx2_kernels);
  }
#endif
  found.push_back(&cpu::baseline_kernels);
  return found;
}

}  // namespace

std::span<const cpu::VectorKernels* const> cpu::supported_kernels() {
  static const std::vector<const VectorKernels*> kernels = detect();
  return kernels;
}

const cpu::VectorKernels& cpu::best_kernels_for(DType dtype) {
  return **std::ranges::find_if(supported_kernels(), [&](const VectorKernels* kernels) {
    return dtype == DType::kBFloat16 || kernels->pairs == nullptr;
  });
}

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::VectorKernels* kernels : cpu::supported_kernels()) {
    names.emplace_back(kernels->name);
  }
  return names;
}

}  // namespace foveate
