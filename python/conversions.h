// From Python's objects to the library's. Tensors arrive as views (see tensors.cpp).
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <cstddef>
#include <utility>

#include "foveate/context.h"
#include "foveate/error.h"
#include "python/pytorch.h"
#include "src/tune/choice.h"

namespace foveate {

using Integer = std::int64_t;

inline Integer integer(nb::handle value) { return nb::cast<Integer>(value); }

template <class T = void>
T* address(nb::handle value) {
  return reinterpret_cast<T*>(nb::cast<std::uintptr_t>(value));
}

inline TensorView tensor_from(nb::handle view) { return nb::cast<const HeldView&>(view).view; }

// A trip to PyTorch's allocator takes as long as a launch, so small requests share one.
struct Scratch {
  nb::handle like, held;
  std::byte* next = nullptr;
  std::size_t left = 0;

  void* operator()(std::size_t bytes) {
    constexpr std::size_t kAlignment = 256, kLeastTaken = 64 << 10;
    bytes = (bytes / kAlignment + 1) * kAlignment;
    if (bytes > left) {
      const nb::gil_scoped_acquire gil;
      if (bytes > kLeastTaken) return allocate(like, held, bytes);
      next = static_cast<std::byte*>(allocate(like, held, left = kLeastTaken));
    }
    left -= bytes;
    return std::exchange(next, next + bytes);
  }
};

// Runs Python's signal handlers, and throws what they raise.
void heed_signals();

// (device, stream, threads, a tensor there, a list for scratch, steering or None). The caller keeps
// the tuple alive.
inline Context context_from(const nb::tuple& fields) {
  return {nb::cast<int>(fields[0]),
          address(fields[1]),
          nb::cast<int>(fields[2]),
          Scratch{fields[3], fields[4]},
          fields[5].is_none() ? nullptr : nb::cast<tune::Steering*>(fields[5]),
          heed_signals};
}

void define_pytorch(nb::module_& module);
void define_tensors(nb::module_& module);
void define_sparse(nb::module_& module);
void define_tuning(nb::module_& module);

}  // namespace foveate
