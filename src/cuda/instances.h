// From a kernel's header and its constants to something that can be launched.
#pragma once

#include <string>
#include <string_view>

#include "foveate/error.h"
#include "src/codegen/functor.h"
#include "src/common/text.h"
#include "src/cuda/fields.h"
#include "src/cuda/modules.h"
#include "src/jit/compiler.h"

namespace foveate::cuda {

constexpr int kModulesKept = 1024;

inline std::string element(const std::string& type) {
  return concat("using Element = ", type, ";\n");
}
inline std::string element(DType dtype) { return element(cuda_type(dtype)); }

inline std::string instance(std::string_view prelude, const std::string& definitions,
                            std::string_view kernels) {
  return concat("#include \"kernels/expr/functor.cuh\"\n#include \"", prelude,
                "\"\n\nnamespace foveate::instance {\n\n", definitions,
                "\n}  // namespace foveate::instance\n\n#include \"", kernels, "\"\n");
}

template <class... Parts>
std::string key_of(const Target& target, const Parts&... parts) {
  std::string key = target.arch;
  append_bytes(key, &target.device);
  (append_bytes(key, &parts), ...);
  return key;
}

// For the best of these shapes. Whoever has functions adds them.
template <class Shape>
std::string module_key(const Target& target, const Family& family, DType dtype,
                       std::span<const Shape> shapes, const tune::Config& config) {
  std::string key = key_of(target, &family, dtype, shapes.size());
  for (const Shape& shape : shapes) append_fields(key, shape);
  for (const std::string& flag : config.compiler_flags()) key += flag;
  return key;
}

// A kernel whose warps trade registers would wait for ever if it were launched with fewer than
// they share out.
inline void check_registers(const jit::Resources& resources, int threads, int blocks_per_sm) {
  const int needed = 65536 / blocks_per_sm / threads / 8 * 8;
  if (resources.registers >= needed) return;
  throw ValueError(concat("this configuration gives ", resources.registers,
                          " registers to a kernel that must have ", needed, ": leave maxregs out"));
}

inline jit::Kernel kernel_of(const Target& target, const jit::Binary& binary, const char* name,
                             int threads, int shared_bytes = 0) {
  if (target.device == kCpu) return {};
  jit::Kernel kernel =
      jit::find_kernel(jit::module_of(binary, target.device), name, threads, shared_bytes);
  kernel.starts_early = jit::device_info(target.device).major >= 9;
  return kernel;
}

}  // namespace foveate::cuda
