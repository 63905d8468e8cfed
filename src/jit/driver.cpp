#include "src/jit/driver.h"

#include <limits>
#include <map>
#include <memory>
#include <mutex>

#include "foveate/error.h"
#include "src/jit/library.h"

namespace foveate::jit {
namespace {

// These mirror cuda.h.
enum DeviceAttribute {
  kMultiprocessors = 16,
  kCacheBytes = 38,
  kMajor = 75,
  kMinor = 76,
  kSharedBytes = 97
};
constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kPortableAndMapped = 3, kRelaxedCapture = 2;
constexpr int kClusterDimension = 4, kProgrammaticStreamSerialization = 6;
constexpr int kUInt16Elements = 1, kNotInterleaved = 0, kSwizzle128 = 3, kPromote128 = 2,
              kFillZeros = 0;

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  u32 grid[3], block[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  u32 attribute_count;
};

constexpr int kMultiprocessorResource = 1;

struct DeviceResource {
  int type;
  u8 reserved[92];
  u32 multiprocessors;
  u8 rest[44];
};

void* library_if_any() {
  static void* const handle = dlopen("libcuda.so.1", RTLD_NOW);
  return handle;
}

void* library() {
  void* const handle = library_if_any();
  if (handle == nullptr) throw std::runtime_error("the NVIDIA driver (libcuda.so.1) was not found");
  return handle;
}

template <class... Arguments>
class Call {
 public:
  explicit Call(const char* name)
      : name_(name), function_(find_symbol<int(Arguments...)>(library(), name)) {}

  int status(Arguments... arguments) const { return function_(arguments...); }

  void operator()(Arguments... arguments) const {
    const int error = status(arguments...);
    if (error == 0) return;
    const char* text = "unknown error";
    find_symbol<int(int, const char**)>(library(), "cuGetErrorString")(error, &text);
    throw std::runtime_error(
        concat("CUDA error ", error, " in ", name_, ": ", text == nullptr ? "" : text));
  }

 private:
  const char* name_;
  int (*function_)(Arguments...);
};

struct Driver {
  Call<u32> init{"cuInit"};
  Call<int*, int> get_device{"cuDeviceGet"};
  Call<int*, int, int> get_attribute{"cuDeviceGetAttribute"};
  Call<char*, int, int> get_name{"cuDeviceGetName"};
  Call<void**, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Call<void**> current_context{"cuCtxGetCurrent"};
  Call<void*> push_context{"cuCtxPushCurrent_v2"};
  Call<void**> pop_context{"cuCtxPopCurrent_v2"};
  Call<void**, const void*> load_module{"cuModuleLoadData"};
  Call<void**, void*, const char*> get_function{"cuModuleGetFunction"};
  Call<void*, int, int> set_attribute{"cuFuncSetAttribute"};
  Call<const LaunchConfig*, void*, const void**, void**> launch{"cuLaunchKernelEx"};
  Call<void**, std::size_t> allocate{"cuMemAlloc_v2"};
  Call<void**, std::size_t, u32> allocate_on_host{"cuMemHostAlloc"};
  Call<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Call<void*, u8, std::size_t, void*> fill{"cuMemsetD8Async"};
  Call<void*, const void*, std::size_t, void*> copy_to_host{"cuMemcpyDtoHAsync_v2"};
  Call<void*> synchronize{"cuStreamSynchronize"};
  Call<void*, int*> capture_status{"cuStreamIsCapturing"};
  Call<void*, u64*> stream_id{"cuStreamGetId"};
  Call<void*, int, u32, void*, const u64*, const u64*, const u32*, const u32*, int, int, int, int>
      encode_tiled{"cuTensorMapEncodeTiled"};
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

// For work that is no part of any stream, which a capture under way might otherwise forbid.
class BesideCapture {
 public:
  BesideCapture() : exchange_(driver().exchange_capture_mode) { exchange_(&mode_); }
  ~BesideCapture() { exchange_.status(&mode_); }
  BesideCapture(const BesideCapture&) = delete;
  BesideCapture& operator=(const BesideCapture&) = delete;

 private:
  const Call<int*>& exchange_;
  int mode_ = kRelaxedCapture;
};

struct Contexts {
  void *primary = nullptr, *green = nullptr;
};

// Both are null under a driver older than CUDA 12.5, which cannot tell.
Contexts contexts_of(void* stream) {
  static const auto query =
      reinterpret_cast<int (*)(void*, void**, void**)>(dlsym(library(), "cuStreamGetCtx_v2"));
  Contexts found;
  return query != nullptr && query(stream, &found.primary, &found.green) == 0 ? found : Contexts{};
}

DeviceInfo query_device(int ordinal) {
  int device = 0;
  driver().init(0);
  driver().get_device(&device, ordinal);
  const auto attribute = [&](DeviceAttribute which) {
    int value = 0;
    driver().get_attribute(&value, which, device);
    return value;
  };
  DeviceInfo info{attribute(kMajor), attribute(kMinor), attribute(kMultiprocessors),
                  attribute(kSharedBytes), attribute(kCacheBytes)};
  driver().retain_context(&info.context, device);
  char name[256] = {};
  driver().get_name(name, sizeof name, device);
  info.name = name;
  return info;
}

}  // namespace

int driver_major() {
  int version = 0;
  if (library_if_any() != nullptr) Call<int*>("cuDriverGetVersion")(&version);
  return version / 1000;
}

const DeviceInfo& device_info(int device) {
  static std::mutex mutex;
  static auto& devices = *new std::map<int, DeviceInfo>;
  const std::lock_guard lock(mutex);
  const auto found = devices.find(device);
  return found != devices.end() ? found->second
                                : devices.emplace(device, query_device(device)).first->second;
}

DeviceScope::DeviceScope(int device) {
  void* wanted = device_info(device).context;
  void* current = nullptr;
  driver().current_context(&current);
  pushed_ = current != wanted && (current == nullptr || contexts_of(nullptr).primary != wanted);
  if (pushed_) driver().push_context(wanted);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has opened the driver.
DeviceScope::~DeviceScope() {
  void* popped = nullptr;
  if (pushed_) driver().pop_context.status(&popped);
}

void* load_module(const std::string& cubin, int device) {
  void *module = nullptr, *context = device_info(device).context;
  driver().push_context(context);
  const auto pop = [](void* pushed) { driver().pop_context.status(&pushed); };
  const std::unique_ptr<void, decltype(pop)> popped_on_leaving(context, pop);
  const BesideCapture beside_capture;
  driver().load_module(&module, cubin.data());
  return module;
}

Kernel find_kernel(void* module, const char* name, int threads, int shared_bytes) {
  Kernel kernel{nullptr, threads, shared_bytes};
  const BesideCapture beside_capture;
  driver().get_function(&kernel.function, module, name);
  if (shared_bytes > 0) {
    driver().set_attribute(kernel.function, kMaxDynamicSharedBytes, shared_bytes);
  }
  return kernel;
}

void* allocate_for_good(std::size_t bytes) {
  void* memory = nullptr;
  const BesideCapture beside_capture;
  return driver().allocate.status(&memory, bytes) == 0 ? memory : nullptr;
}

void* allocate_mapped_for_good(std::size_t bytes) {
  void* memory = nullptr;
  const BesideCapture beside_capture;
  driver().allocate_on_host(&memory, bytes, kPortableAndMapped);
  return memory;
}

void Stream::launch_with(const Kernel& kernel, i64 blocks, const void** arguments) const {
  if (blocks > std::numeric_limits<int>::max()) {
    throw ValueError(
        concat("this call needs ", blocks, " thread blocks but must need fewer than 2^31"));
  }
  const LaunchAttribute attributes[] = {{kProgrammaticStreamSerialization, {1}},
                                        {kClusterDimension, {kernel.cluster, 1, 1}}};
  const LaunchConfig config{{static_cast<u32>(blocks), 1, 1},
                            {static_cast<u32>(kernel.threads), 1, 1},
                            static_cast<u32>(kernel.shared_bytes),
                            handle_,
                            attributes,
                            kernel.cluster > 1 ? 2U : (kernel.starts_early ? 1U : 0U)};
  driver().launch(&config, kernel.function, arguments, nullptr);
}

void Stream::zero(void* memory, std::size_t bytes) const {
  driver().fill(memory, 0, bytes, handle_);
}

void Stream::wait() const { driver().synchronize(handle_); }

void Stream::read(void* to, const void* from, std::size_t bytes) const {
  driver().copy_to_host(to, from, bytes, handle_);
  wait();
}

int Stream::green_multiprocessors() const {
  void* const green = contexts_of(handle_).green;
  if (green == nullptr) return 0;
  static const Call<void*, DeviceResource*, int> get_resource("cuGreenCtxGetDevResource");
  alignas(8) DeviceResource resource{};
  get_resource(green, &resource, kMultiprocessorResource);
  return static_cast<int>(resource.multiprocessors);
}

bool Stream::is_capturing() const {
  int status = 0;
  driver().capture_status(handle_, &status);
  return status != 0;
}

u64 Stream::id() const {
  u64 id = 0;
  driver().stream_id(handle_, &id);
  return id;
}

void encode_tensor_map(void* map, const TiledTensor& tensor) {
  constexpr u32 kEveryElement[] = {1, 1, 1, 1};
  driver().encode_tiled(map, kUInt16Elements, 4, tensor.data, tensor.sizes.data(),
                        tensor.byte_strides.data(), tensor.box.data(), kEveryElement,
                        kNotInterleaved, kSwizzle128, kPromote128, kFillZeros);
}

}  // namespace foveate::jit
