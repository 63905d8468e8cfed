#include <vector>

#include "foveate/context.h"
#include "src/cpu/vector_kernels.h"

namespace foveate {
namespace {

std::vector<const cpu::VectorKernels*> detect() {
  std::vector<const cpu::VectorKernels*> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(&cpu::avx512_kernels);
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

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::VectorKernels* kernels : cpu::supported_kernels()) {
    names.emplace_back(kernels->name);
  }
  return names;
}

}  // namespace foveate
