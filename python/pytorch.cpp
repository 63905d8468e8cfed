#include "python/pytorch.h"

#include "python/conversions.h"

namespace foveate {
namespace {

bool holds(nb::handle question) { return question().is(Py_True); }

// A compiled graph opens its level without telling Python, and PyTorch answers only by refusing to
// open a second. No other thread can come between these two calls.
bool in_forward_mode() {
  const nb::handle internals = pytorch().internals;
  try {
    const nb::object level = internals.attr("_enter_dual_level"_name)();
    internals.attr("_exit_dual_level"_name)(level);
    return false;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return true;
  }
}

}  // namespace

const PyTorch& pytorch() {
  static const PyTorch objects;
  return objects;
}

nb::tuple context_of(nb::handle like, nb::handle steering) {
  const nb::handle torch = pytorch().torch;
  if (!nb::cast<bool>(like.attr("is_cuda"_name))) {  // Other devices' tensors are refused by name.
    const nb::object threads = torch.attr("get_num_threads"_name)();
    return nb::make_tuple(kCpu, 0, threads, like, nb::list(), steering);
  }
  const nb::object rocm = torch.attr("version"_name).attr("hip"_name);
  if (!rocm.is_none()) {  // Its devices are called "cuda" too.
    throw NotImplementedError("this PyTorch is built for ROCm " + nb::cast<std::string>(rocm) +
                              ", but Foveate runs on NVIDIA's GPUs and on the CPU alone");
  }
  const nb::object device = like.attr("get_device"_name)();
  const nb::object stream = pytorch().internals.attr("_cuda_getCurrentRawStream"_name)(device);
  return nb::make_tuple(device, stream, 1, like, nb::list(), steering);
}

void* allocate(nb::handle like, nb::handle held, std::size_t bytes) {
  const nb::object byte = pytorch().torch.attr("uint8"_name);
  const nb::object memory = like.attr("new_empty"_name)(bytes, nb::arg("dtype") = byte);
  nb::borrow<nb::list>(held).append(memory);
  return address(memory.attr("data_ptr"_name)());
}

bool is_traced(const nb::list& tensors) {
  const PyTorch& own = pytorch();
  if (integer(own.count_modes()) > 0 || holds(own.is_transformed) ||
      integer(own.forward_ad.attr("_current_level"_name)) >= 0) {
    return true;
  }
  for (const nb::handle tensor : tensors) {
    if (!own.is_plain(tensor)) return true;
    // One that has outlived its transform is a wrapper, which only PyTorch's dispatcher removes.
    if (!dense_rank(tensor) && !nb::cast<bool>(own.internals.attr("_has_storage"_name)(tensor))) {
      return true;
    }
  }
  return nb::cast<bool>(tensors[0].attr("is_meta"_name)) || holds(own.is_tracing);
}

bool needs_gradients(const nb::list& tensors) {
  const PyTorch& own = pytorch();
  if (!holds(own.is_grad_enabled)) return false;
  for (const nb::handle tensor : tensors) {
    // A subclass would see the attribute being read.
    const nb::object needs = own.is_plain(tensor)
                                 ? nb::object(tensor.attr("requires_grad"_name))
                                 : own.internals.attr("_any_requires_grad"_name)(tensor);
    if (nb::cast<bool>(needs)) return true;
  }
  return false;
}

bool is_deterministic() { return holds(pytorch().is_deterministic); }

void define_pytorch(nb::module_& module) {
  pytorch();
  module.def("context_of", context_of, nb::arg("like"), nb::arg("steering").none() = nb::none());
  module.def("is_traced", is_traced);
  module.def("in_forward_mode", in_forward_mode);
  module.def("needs_gradients", needs_gradients);
}

}  // namespace foveate
