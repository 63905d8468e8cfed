// From Python's objects to the library's. Tensors arrive as views (see tensors.cpp).
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <cstddef>
#include <utility>

#include "foveate/context.h"
#include "foveate/error.h"
#include "src/tune/choice.h"

namespace nb = nanobind;

namespace foveate {

using Integer = std::int64_t;

inline Integer integer(nb::handle value) { return nb::cast<Integer>(value); }

template <std::size_t kSize>
struct Literal {
  char text[kSize]{};
  constexpr Literal(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }
};

// A Python string that is made once, and not at each look-up.
template <Literal kLiteral>
nb::handle operator""_name() {
  static const nb::handle name = PyUnicode_InternFromString(kLiteral.text);
  return name;
}

inline bool is_instance(nb::handle value, nb::handle type) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

template <class T = void>
T* address(nb::handle value) {
  return reinterpret_cast<T*>(nb::cast<std::uintptr_t>(value));
}

// A view that keeps its tensor alive.
struct HeldView {
  TensorView view;
  nb::object tensor;
};

nb::handle tensor_type();
// Of the tensor, or of a copy if its memory does not hold its values.
HeldView describe(nb::handle tensor, nb::handle name);
// Quicker, for a result that was just allocated or checked.
HeldView describe_own(nb::handle tensor, nb::handle name);

inline TensorView tensor_from(nb::handle view) { return nb::cast<const HeldView&>(view).view; }

template <class T>
std::optional<T> unless_none(T (*convert)(nb::handle), nb::handle value) {
  return value.is_none() ? std::nullopt : std::optional(convert(value));
}

// A trip to PyTorch's allocator takes as long as a launch, so small requests share one.
struct Scratch {
  nb::handle allocate;
  std::byte* next = nullptr;
  std::size_t left = 0;

  void* operator()(std::size_t bytes) {
    constexpr std::size_t kAlignment = 256, kLeastTaken = 64 << 10;
    bytes = (bytes / kAlignment + 1) * kAlignment;
    if (bytes > left) {
      const nb::gil_scoped_acquire gil;
      if (bytes > kLeastTaken) return address(allocate(bytes));
      next = address<std::byte>(allocate(left = kLeastTaken));
    }
    left -= bytes;
    return std::exchange(next, next + bytes);
  }
};

// Runs Python's signal handlers, and throws what they raise.
void heed_signals();

// (device, stream, threads, allocate, steering or None). The caller keeps the tuple alive.
inline Context context_from(const nb::tuple& fields) {
  return {nb::cast<int>(fields[0]),
          address(fields[1]),
          nb::cast<int>(fields[2]),
          Scratch{fields[3]},
          fields[4].is_none() ? nullptr : nb::cast<tune::Steering*>(fields[4]),
          heed_signals};
}

void define_tensors(nb::module_& module);
void define_sparse(nb::module_& module);
void define_tuning(nb::module_& module);

}  // namespace foveate
