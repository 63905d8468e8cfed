// What the binding asks of PyTorch, through Python and DLPack. It links to no PyTorch.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstddef>
#include <optional>

#include "foveate/tensor.h"

namespace nb = nanobind;

namespace foveate {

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

// They last as long as the process.
struct PyTorch {
  nb::handle torch = nb::module_::import_("torch").release();
  nb::handle internals = nb::module_::import_("torch._C").release();
  nb::handle forward_ad = nb::module_::import_("torch.autograd.forward_ad").release();
  nb::handle tensor = torch.attr("Tensor"), parameter = torch.attr("nn").attr("Parameter");
  // Every call asks these.
  nb::handle count_modes = internals.attr("_len_torch_dispatch_stack"),
             is_transformed = internals.attr("_are_functorch_transforms_active"),
             is_tracing = internals.attr("_is_tracing"),
             is_grad_enabled = internals.attr("is_grad_enabled"),
             is_deterministic = internals.attr("_get_deterministic_algorithms");

  bool is_plain(nb::handle value) const {
    return value.type().is(tensor) || value.type().is(parameter);
  }
};
const PyTorch& pytorch();

// A view that keeps its tensor alive.
struct HeldView {
  TensorView view;
  nb::object tensor;
};

// None if it is sparse, nested or without memory.
std::optional<int> dense_rank(nb::handle tensor);
// Only its sizes and strides, if it is also plain.
std::optional<TensorView> plain_layout(nb::handle tensor);
// Of the tensor, or of a copy if its memory does not hold its values.
HeldView describe(nb::handle tensor, nb::handle name);
// Quicker, for a result that was just allocated or checked.
HeldView describe_own(nb::handle tensor, nb::handle name);

// The stream, threads and allocator for a call on this tensor's device. See `context_from`.
nb::tuple context_of(nb::handle like, nb::handle steering);
// Bytes on `like`'s device, which last as long as `held`.
void* allocate(nb::handle like, nb::handle held, std::size_t bytes);

// Whether a tracer, a mode, a transform, a subclass or forward mode needs to see a call.
bool is_traced(const nb::list& tensors);
bool needs_gradients(const nb::list& tensors);
bool is_deterministic();

}  // namespace foveate
