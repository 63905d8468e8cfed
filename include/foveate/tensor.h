// Views of memory that someone else owns.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace foveate {

// clang-format off
// Name, the C++ type of an element, and PyTorch's name.
#define FOVEATE_DTYPES(X) \
  X(Bool, bool, "bool") X(UInt8, u8, "uint8") X(Int8, i8, "int8") X(Int16, i16, "int16") \
  X(Int32, int, "int32") X(Int64, i64, "int64") X(Float16, Half, "float16") \
  X(BFloat16, BFloat16, "bfloat16") X(Float32, float, "float32") X(Float64, double, "float64") \
  FOVEATE_READ_ONLY_DTYPES(X)

// A function may read these from a tensor, but not cast to them.
#define FOVEATE_READ_ONLY_DTYPES(X) \
  X(UInt16, u16, "uint16") X(UInt32, u32, "uint32") X(UInt64, u64, "uint64") \
  X(Float8E4M3, Float8E4M3, "float8_e4m3fn") X(Float8E5M2, Float8E5M2, "float8_e5m2")
// clang-format on

enum class DType : std::uint8_t {
#define FOVEATE_ENUMERATE(Name, Type, text) k##Name,
  FOVEATE_DTYPES(FOVEATE_ENUMERATE)
#undef FOVEATE_ENUMERATE
};

constexpr int kMaxRank = 8;
constexpr int kCpu = -1;  // Any other device is a CUDA ordinal.

struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int device = kCpu;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> sizes{};
  std::array<std::int64_t, kMaxRank> strides{};  // In elements.

  bool operator==(const TensorView&) const = default;
};

// In row-major order.
TensorView dense_view(void* data, DType dtype, int device,
                      std::initializer_list<std::int64_t> sizes);

}  // namespace foveate
