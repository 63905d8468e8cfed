#include "tests/mock/mock.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>

mock::Device& mock::device() {
  static Device instance;
  return instance;
}

namespace {

using u32 = std::uint32_t;
using u64 = std::uint64_t;

struct Function {
  std::string name;
  const std::string& binary;
};

struct LaunchConfig {
  u32 grid[3], block[3], shared_bytes;
  void* stream;
  struct Attribute {
    int id;
    alignas(8) u32 value[16];
  }* attributes;
  u32 attribute_count;
};

struct Program {
  std::string binary, log{};
};

int context;

template <class T, class Value>
int answer(T* place, Value value) {
  *place = value;
  return 0;
}

int copy(char* to, const std::string& text) {
  std::ranges::copy(text, to);
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

int cuInit() { return 0; }
int cuDriverGetVersion(int* version) { return answer(version, 13000); }
int cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }
int cuDeviceGetName(char* name) { return copy(name, mock::kName + std::string(1, '\0')); }
int cuDeviceGetAttribute(int* value, int which) {
  const std::map<int, int> values{{16, 132}, {38, 50 << 20}, {75, 9}, {76, 0}, {97, 227 << 10}};
  return answer(value, values.at(which));
}
int cuDevicePrimaryCtxRetain(void** primary) { return answer(primary, &context); }
int cuCtxGetCurrent(void** current) { return answer(current, &context); }
int cuCtxPushCurrent_v2() { return 0; }
int cuCtxPopCurrent_v2() { return 0; }
int cuThreadExchangeStreamCaptureMode() { return 0; }
int cuFuncSetAttribute() { return 0; }
int cuStreamSynchronize() { return 0; }
int cuStreamGetCtx_v2(void* /*stream*/, void** primary) { return answer(primary, &context); }
int cuStreamGetId(void* stream, u64* id) { return answer(id, reinterpret_cast<u64>(stream)); }
int cuStreamIsCapturing(void* /*stream*/, int* status) {
  return answer(status, mock::device().capturing);
}

int cuModuleLoadData(void** module, const char* binary) {
  return answer(module, new std::string(binary));
}
int cuModuleGetFunction(void** function, const std::string* module, const char* name) {
  return answer(function, new Function{name, *module});
}

int cuMemAlloc_v2(u64* memory, std::size_t bytes) {
  static std::atomic<u64> next = u64{0x6d} << 40;
  return answer(memory, next.fetch_add(bytes));
}
int cuMemHostAlloc(void** memory, std::size_t bytes) {
  return answer(memory, std::calloc(bytes, 1));
}
int cuMemcpyDtoHAsync_v2(void* to, const void* /*from*/, std::size_t bytes) {
  std::memset(to, 0, bytes);
  return 0;
}
int cuMemsetD8Async(void* memory, unsigned char /*value*/, std::size_t bytes) {
  if (mock::device().on_zero) mock::device().on_zero(memory, bytes);
  return 0;
}

// The map holds the address, the sizes, the strides and the box.
int cuTensorMapEncodeTiled(u64* map, int /*type*/, u32 rank, u64 data, const u64* sizes,
                           const u64* strides, const u32* box) {
  std::fill_n(map, 16, 0);
  *map = data;
  std::copy_n(box, rank, std::copy_n(strides, rank - 1, std::copy_n(sizes, rank, map + 1)));
  return 0;
}

int cuLaunchKernelEx(const LaunchConfig* config, const Function* function, void** arguments) {
  if (!mock::device().on_launch) return 0;
  mock::device().on_launch({function->name, function->binary, config->grid[0], config->block[0],
                            config->shared_bytes,
                            config->attribute_count > 1 ? config->attributes[1].value[0] : 1,
                            config->attribute_count > 0, arguments});
  return 0;
}

// No real NVRTC has this version, so none of them reads these binaries from a cache.
int nvrtcVersion(int* major, int* minor) { return answer(major, 13) + answer(minor, 999); }
int nvrtcGetNumSupportedArchs(int* count) { return answer(count, 1); }
int nvrtcGetSupportedArchs(int* archs) { return answer(archs, 80); }
int nvrtcCreateProgram(Program** program, const char* source) {
  return answer(program, new Program{source});
}
int nvrtcDestroyProgram(Program** program) {
  delete *program;
  return 0;
}
int nvrtcCompileProgram(Program* program, int count, const char** options) {
  for (int at = 0; at < count; ++at) program->binary += std::string("// ") + options[at] + "\n";
  const auto& spills = mock::device().spilled_bytes;
  for (const std::string kernel : {"forward", "backward", "gather", "index"}) {
    program->log += "Function properties for foveate_" + kernel + "\n  " +
                    std::to_string(spills ? spills(program->binary) : 0) +
                    " bytes spill stores\nUsed 256 registers\n";
  }
  return 0;
}
int nvrtcGetProgramLogSize(Program* program, std::size_t* size) {
  return answer(size, program->log.size());
}
int nvrtcGetProgramLog(Program* program, char* log) { return copy(log, program->log); }
int nvrtcGetCUBINSize(Program* program, std::size_t* size) {
  return answer(size, program->binary.size());
}
int nvrtcGetCUBIN(Program* program, char* binary) { return copy(binary, program->binary); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
