// Reads PyTorch's tensors through DLPack's table of C functions.
#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "python/conversions.h"
#include "src/common/dtype.h"

namespace foveate {
namespace {

// The start of DLPackExchangeAPI, in major version 1.
struct Exchange {
  std::uint32_t major, minor;
  void *older, *allocate, *share, *adopt;
  int (*borrow)(PyObject* tensor, nb::dlpack::dltensor* into);
};

constexpr int kDlpackCpu = 1, kDlpackCuda = 2, kDlpackRocm = 10;

const Exchange* exchange = nullptr;
std::vector<PyObject*> dtypes;

void look_up_exchange() {
#define FOVEATE_LOOK_UP(Name, Type, text) dtypes.push_back(pytorch().torch.attr(text).ptr());
  FOVEATE_DTYPES(FOVEATE_LOOK_UP)
#undef FOVEATE_LOOK_UP
  const nb::object capsule = pytorch().tensor.attr("__dlpack_c_exchange_api__");
  exchange = static_cast<Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (exchange == nullptr) throw nb::python_error();
  if (exchange->major != 1) throw nb::import_error("PyTorch must speak version 1 of DLPack");
}

template <class... Values>
std::string formatted(const char* form, const Values&... values) {
  return nb::str(form).format(values...).c_str();
}

// DLPack's own dtypes would not tell torch.uint4 from torch.uint8.
DType dtype_of(nb::handle tensor, nb::handle name) {
  const nb::object dtype = tensor.attr("dtype"_name);
  const auto found = std::ranges::find(dtypes, dtype.ptr());
  if (found == dtypes.end()) {
    throw TypeError(
        formatted("{} is {} but must be a real dtype, such as torch.bfloat16", name, dtype));
  }
  return static_cast<DType>(found - dtypes.begin());
}

nb::dlpack::dltensor borrow(nb::handle tensor, nb::handle name) {
  nb::dlpack::dltensor borrowed;
  if (exchange->borrow(tensor.ptr(), &borrowed) == 0) {
    const int type = borrowed.device.device_type;
    if (type == kDlpackCpu || type == kDlpackCuda || type == kDlpackRocm) return borrowed;
  } else {
    nb::python_error error;
    if (nb::cast<bool>(tensor.attr("is_cpu")) || nb::cast<bool>(tensor.attr("is_cuda"))) {
      throw std::move(error);
    }
  }
  throw ValueError(formatted("{} is on {} but must be on the CPU or a CUDA device", name,
                             tensor.attr("device")));
}

std::optional<nb::dlpack::dltensor> try_to_borrow(nb::handle tensor) {
  nb::dlpack::dltensor borrowed;
  if (exchange->borrow(tensor.ptr(), &borrowed) == 0) return borrowed;
  PyErr_Clear();
  return std::nullopt;
}

TensorView with_layout(TensorView view, const nb::dlpack::dltensor& borrowed) {
  view.rank = borrowed.ndim;
  std::copy_n(borrowed.shape, borrowed.ndim, view.sizes.begin());
  std::copy_n(borrowed.strides, borrowed.ndim, view.strides.begin());
  return view;
}

// From the start of its first entry to the end of its last.
Integer bytes_spanned(const TensorView& view) {
  if (is_empty(view)) return 0;
  Integer entries = 1;
  for (int axis = 0; axis < view.rank; ++axis) {
    entries += (view.sizes[axis] - 1) * view.strides[axis];
  }
  return entries * size_of(view.dtype);
}

// Whether all are plain, dense tensors with four axes. If not, Python finds out more.
bool are_heads(nb::handle query, nb::handle key, nb::handle value) {
  return std::ranges::all_of(std::array{query, key, value}, [](nb::handle tensor) {
    return pytorch().is_plain(tensor) && dense_rank(tensor) == 4;
  });
}

}  // namespace

std::optional<int> dense_rank(nb::handle tensor) {
  const auto borrowed = try_to_borrow(tensor);
  return borrowed ? std::optional<int>(borrowed->ndim) : std::nullopt;
}

std::optional<TensorView> plain_layout(nb::handle tensor) {
  if (!pytorch().is_plain(tensor)) return std::nullopt;
  const auto borrowed = try_to_borrow(tensor);
  if (!borrowed || borrowed->ndim > kMaxRank) return std::nullopt;
  return with_layout({}, *borrowed);
}

HeldView describe_own(nb::handle tensor, nb::handle name) {
  if (!is_instance(tensor, pytorch().tensor)) {
    throw TypeError(
        formatted("{} is {} but must be a torch.Tensor", name, tensor.type().attr("__name__")));
  }
  const DType dtype = dtype_of(tensor, name);
  const nb::dlpack::dltensor borrowed = borrow(tensor, name);
  if (borrowed.ndim > kMaxRank) {
    throw ValueError(
        concat("a tensor has ", borrowed.ndim, " axes but must have at most ", kMaxRank));
  }
  const int device = borrowed.device.device_type == kDlpackCpu ? kCpu : borrowed.device.device_id;
  void* data = static_cast<std::byte*>(borrowed.data) + borrowed.byte_offset;
  return {with_layout({data, dtype, device}, borrowed), nb::borrow(tensor)};
}

HeldView describe(nb::handle tensor, nb::handle name) {
  HeldView held = describe_own(tensor, name);
  if (const Integer span = bytes_spanned(held.view); span > 0) {
    const Integer start = integer(tensor.attr("storage_offset"_name)()) * size_of(held.view.dtype);
    const Integer stored =
        reinterpret_cast<Integer>(held.view.data) == start
            ? 0
            : integer(tensor.attr("untyped_storage"_name)().attr("nbytes"_name)());
    if (stored < start + span) {
      if (!nb::cast<bool>(tensor.attr("_is_zerotensor")())) {  // As autograd gives for sgn.
        throw ValueError(concat(nb::str(name).c_str(), " has ", stored,
                                " bytes of storage but must have ", start + span, " for shape ",
                                shape_of(held.view),
                                ": it was freed or shrunk, or only wraps other tensors"));
      }
      return describe(pytorch().torch.attr("zeros")(tensor.attr("shape"),
                                                    nb::arg("dtype") = tensor.attr("dtype"),
                                                    nb::arg("device") = tensor.attr("device")),
                      name);
    }
  }
  if (tensor.attr("is_neg"_name)().is(Py_True)) {
    return describe(tensor.attr("resolve_neg")(), name);
  }
  return held;
}

void define_tensors(nb::module_& module) {
  look_up_exchange();
  nb::class_<HeldView>(module, "View")
      .def_ro("tensor", &HeldView::tensor)
      .def_prop_ro("address",
                   [](const HeldView& held) { return reinterpret_cast<Integer>(held.view.data); })
      .def_prop_ro("bytes_spanned", [](const HeldView& held) { return bytes_spanned(held.view); });
  module.def("are_heads", are_heads, nb::arg().none(), nb::arg().none(), nb::arg().none());
  module.def("describe", describe);
  module.def("describe_own", describe_own);
}

}  // namespace foveate
