// The checks that all operations share. Each message names the argument, what it is and what it
// must be.
#pragma once

#include <cmath>
#include <limits>
#include <optional>
#include <ostream>
#include <span>
#include <string_view>

#include "foveate/error.h"
#include "kernels/params/sinks.h"
#include "src/common/dtype.h"

namespace foveate {

constexpr i64 kLongest = std::numeric_limits<int>::max();

inline std::string device_name(int device) {
  return device == kCpu ? "cpu" : concat("cuda:", device);
}

inline void check_device(std::string_view name, const TensorView& tensor, int device) {
  if (tensor.device == device) return;
  throw ValueError(
      concat(name, " is on ", device_name(tensor.device), " but must be on ", device_name(device)));
}

inline void check_float(std::string_view name, DType dtype) {
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16 || dtype == DType::kFloat32) return;
  throw TypeError(concat(name, " is ", name_of(dtype),
                         " but must be torch.bfloat16, torch.float16 or torch.float32"));
}

inline void check_range(std::string_view name, i64 value, i64 least, i64 most) {
  if (value >= least && value <= most) return;
  throw ValueError(concat(name, " is ", value, " but must be from ", least, " to ", most));
}

// A part of a rule that becomes text only if the check fails.
struct Sizes {
  std::span<const i64> sizes;

  friend std::ostream& operator<<(std::ostream& text, const Sizes& part) {
    return text << "[" << join(part.sizes, ", ") << "]";
  }
};

template <class... Parts>
void check_shape(bool holds, std::string_view name, const TensorView& tensor,
                 const Parts&... rule) {
  if (!holds) throw ValueError(concat(name, " has shape ", shape_of(tensor), " but ", rule...));
}

inline void check_dtype(std::string_view name, DType dtype, DType wanted,
                        std::string_view note = {}) {
  if (dtype == wanted) return;
  throw TypeError(concat(name, " is ", name_of(dtype), " but must be ", name_of(wanted), note));
}

inline void check_integer(std::string_view name, DType dtype) {
  if (dtype != DType::kInt64) check_dtype(name, dtype, DType::kInt32, " or torch.int64");
}

inline void check_sizes(std::string_view name, const TensorView& tensor) {
  check_shape(std::ranges::max(tensor.sizes) <= kLongest, name, tensor,
              "each size must be at most 2^31 - 1");
}

inline void check_axes(std::string_view name, const TensorView& tensor, int device, int rank,
                       std::string_view axes) {
  check_device(name, tensor, device);
  check_shape(tensor.rank == rank, name, tensor, "must have ", rank, " axes: ", axes);
  check_sizes(name, tensor);
}

inline void check_head_size(std::string_view name, const TensorView& tensor) {
  constexpr i64 kLargest = 512;
  check_shape(tensor.sizes[3] >= 1 && tensor.sizes[3] <= kLargest, name, tensor,
              "its head size must be from 1 to ", kLargest);
}

inline void check_scale(std::string_view name, std::optional<double> scale) {
  if (!scale || std::isfinite(static_cast<float>(*scale))) return;
  throw ValueError(concat(name, " is ", *scale, " but must be finite"));
}

inline void check_sinks(const std::optional<TensorView>& sinks, i64 heads, int device) {
  if (!sinks) return;
  check_float("sinks", sinks->dtype);
  check_device("sinks", *sinks, device);
  check_shape(sinks->rank == 1 && sinks->sizes[0] == heads, "sinks", *sinks, "must have shape [",
              heads, "]");
}

inline Sinks sinks_of(const std::optional<TensorView>& sinks) {
  if (!sinks) return {};
  const Sinks::Format narrow = sinks->dtype == DType::kFloat16 ? Sinks::kHalf : Sinks::kBFloat16;
  return {sinks->data, sinks->strides[0], sinks->dtype == DType::kFloat32 ? Sinks::kFloat : narrow};
}

}  // namespace foveate
