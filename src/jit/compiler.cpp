#include "src/jit/compiler.h"

#include <atomic>
#include <chrono>
#include <iostream>
#include <utility>

#include "foveate/context.h"
#include "src/common/memo.h"
#include "src/common/text.h"
#include "src/jit/disk_cache.h"
#include "src/jit/driver.h"
#include "src/jit/headers.h"
#include "src/jit/nvrtc.h"

namespace foveate {
namespace {

std::atomic<i64> compiles, disk_loads;
std::atomic<double> compile_seconds;

jit::Binary read_or_compile(const std::string& source, const std::string& arch,
                            const std::vector<std::string>& flags) {
  std::vector<std::string> options = jit::nvrtc_options(arch);
  options.insert(options.end(), flags.begin(), flags.end());
  const std::string key = concat("NVRTC ", nvrtc_version(), " ", join(options, " "), "\nheaders ",
                                 jit::embedded_headers().digest, "\n", source);
  const std::string folder = cache_folder();
  if (auto stored = folder.empty() ? std::nullopt : jit::read_entry(folder, key)) {
    ++disk_loads;
    return *std::move(stored);
  }
  if (switched_on("FOVEATE_PRINT_SOURCE")) std::cerr << source + "\n";
  const auto start = std::chrono::steady_clock::now();
  jit::Binary binary = jit::run_nvrtc(source, options);
  compile_seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  ++compiles;
  if (!folder.empty()) jit::write_entry(folder, key, binary);
  return binary;
}

}  // namespace

Stats stats() { return {compiles, disk_loads, compile_seconds}; }

std::string cache_folder() {
  if (const auto chosen = environment("FOVEATE_CACHE_DIR"); !chosen.empty()) {
    return std::string(chosen);
  }
  if (const auto caches = environment("XDG_CACHE_HOME"); !caches.empty()) {
    return concat(caches, "/foveate");
  }
  const auto home = environment("HOME");
  return home.empty() ? "" : concat(home, "/.cache/foveate");
}

const jit::Binary& jit::compile(const std::string& source, const std::string& arch,
                                const std::vector<std::string>& flags) {
  static auto& binaries = *new Memo<std::string, Binary>;
  return binaries.get(concat(arch, join(flags, " "), "\n", source),
                      [&] { return read_or_compile(source, arch, flags); });
}

void* jit::module_of(const Binary& binary, int device) {
  static auto& modules = *new Memo<std::pair<const Binary*, int>, void*>;
  return modules.get({&binary, device}, [&] { return load_module(binary.cubin, device); });
}

}  // namespace foveate
