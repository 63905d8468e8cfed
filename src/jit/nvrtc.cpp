#include "src/jit/nvrtc.h"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <memory>
#include <tuple>
#include <utility>

#include "foveate/context.h"
#include "src/jit/driver.h"
#include "src/jit/headers.h"
#include "src/jit/library.h"

namespace foveate {
namespace {

struct Wishes {
  std::vector<std::string> folders;
  int major = 0;
};

Wishes& wishes() {
  static Wishes given;
  return given;
}

struct Nvrtc {
  void* library = nullptr;
  int major = 0, minor = 0;

  template <class... Arguments>
  int call(const std::string& name, Arguments... arguments) const {
    return jit::find_symbol<int(Arguments...)>(library, name.c_str())(arguments...);
  }

  std::string result(void* program, const char* what) const {
    std::size_t size = 0;
    call(concat("nvrtcGet", what, "Size"), program, &size);
    std::string bytes(size, '\0');
    call(concat("nvrtcGet", what), program, bytes.data());
    return bytes;
  }
};

Nvrtc open_nvrtc() {
  std::vector<std::string> places = wishes().folders;
  places.emplace_back();  // The system's search path.
  for (const int major : jit::nvrtc_majors(wishes().major, jit::driver_major())) {
    for (const std::filesystem::path folder : places) {
      Nvrtc found{dlopen((folder / concat("libnvrtc.so.", major)).c_str(), RTLD_NOW)};
      if (found.library == nullptr) continue;
      found.call("nvrtcVersion", &found.major, &found.minor);
      // NVRTC opens this by its bare name, which works only if it is on the path or loaded.
      dlopen((folder / concat("libnvrtc-builtins.so.", found.major, ".", found.minor)).c_str(),
             RTLD_NOW);
      return found;
    }
  }
  throw std::runtime_error(
      "NVRTC 12 or 13 was not found. It comes with PyTorch's CUDA wheels, or with "
      "`pip install nvidia-cuda-nvrtc` (for CUDA 12, nvidia-cuda-nvrtc-cu12)");
}

const Nvrtc& nvrtc() {
  static const Nvrtc instance = open_nvrtc();
  return instance;
}

std::vector<const char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<const char*> pointers(strings.size());
  std::ranges::transform(strings, pointers.begin(), &std::string::c_str);
  return pointers;
}

}  // namespace

void set_nvrtc_folders(std::vector<std::string> folders, int cuda_major) {
  wishes() = {std::move(folders), cuda_major};
}

std::string nvrtc_version() { return concat(nvrtc().major, ".", nvrtc().minor); }

std::vector<int> jit::nvrtc_majors(int wanted, int driver) {
  std::vector<int> majors{13, 12};
  std::ranges::sort(majors, std::greater{}, [&](int major) {
    return std::tuple(driver == 0 || major <= driver, major == wanted, major);
  });
  return majors;
}

void jit::check_nvrtc_suits_driver() {
  if (nvrtc().major <= driver_major()) return;
  throw std::runtime_error(concat("the driver is for CUDA ", driver_major(),
                                  " and cannot load what NVRTC ", nvrtc_version(),
                                  " compiles. Update it, or `pip install nvidia-cuda-nvrtc-cu12`"));
}

std::vector<int> jit::nvrtc_capabilities() {
  int count = 0;
  nvrtc().call("nvrtcGetNumSupportedArchs", &count);
  std::vector<int> capabilities(count);
  nvrtc().call("nvrtcGetSupportedArchs", capabilities.data());
  return capabilities;
}

int jit::capability_for(int card, const std::vector<int>& known) {
  for (const int candidate : {card, card / 10 * 10}) {
    if (std::ranges::find(known, candidate) != known.end()) return candidate;
  }
  return 0;
}

std::vector<std::string> jit::nvrtc_options(const std::string& arch) {
  std::vector<std::string> options{"-arch=" + arch, "-std=c++20", "-default-device",
                                   "--device-int128", "--ptxas-options=-v"};
  // A hit in NVRTC's own cache would come without ptxas's report.
  if (std::pair(nvrtc().major, nvrtc().minor) >= std::pair(12, 9)) {
    options.emplace_back("--no-cache");
  }
  return options;
}

jit::Binary jit::run_nvrtc(const std::string& source, const std::vector<std::string>& options) {
  const Headers headers = embedded_headers();
  void* program = nullptr;
  nvrtc().call("nvrtcCreateProgram", &program, source.c_str(), "foveate.cu",
               static_cast<int>(headers.names.size()), headers.texts.data(), headers.names.data());
  const auto destroy = [](void* handle) { nvrtc().call("nvrtcDestroyProgram", &handle); };
  const std::unique_ptr<void, decltype(destroy)> owner(program, destroy);
  const std::vector<const char*> flags = c_strings(options);
  const int status =
      nvrtc().call("nvrtcCompileProgram", program, static_cast<int>(flags.size()), flags.data());
  const std::string log = nvrtc().result(program, "ProgramLog");
  if (status != 0) {
    throw std::runtime_error(
        concat("NVRTC ", nvrtc_version(), " could not compile a kernel:\n", log.c_str()));
  }
  return {nvrtc().result(program, "CUBIN"), log};
}

}  // namespace foveate
