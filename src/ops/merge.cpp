#include "foveate/merge.h"

#include "src/ops/backends.h"
#include "src/ops/tensor_checks.h"

namespace foveate {

void merge_states(const Context& context, const TensorView& outs, const TensorView& lses, void* out,
                  float* lse) {
  check_float("outs", outs.dtype);
  check_dtype("lses", lses.dtype, DType::kFloat32);
  check_axes("outs", outs, context.device, 3, "[parts, rows, size]");
  check_axes("lses", lses, context.device, 2, "[parts, rows]");
  const i64 parts = outs.sizes[0], rows = outs.sizes[1], columns = outs.sizes[2];
  check_shape(lses.sizes[0] == parts && lses.sizes[1] == rows, "lses", lses, "must have shape [",
              parts, ", ", rows, "]");
  for (const auto& [name, tensor] : {std::pair{"outs", &outs}, {"lses", &lses}}) {
    i64 entries = 1;
    for (int axis = tensor->rank - 1; axis >= 0; entries *= tensor->sizes[axis--]) {
      check_shape(tensor->strides[axis] == entries || tensor->sizes[axis] == 1 || is_empty(*tensor),
                  name, *tensor, "must be contiguous");
    }
  }
  const auto backend = backend_for(context);
  if (rows == 0) return;
  backend->merge(outs.dtype, {outs.data, static_cast<const float*>(lses.data), out, lse, rows,
                              static_cast<int>(parts), static_cast<int>(columns)});
}

}  // namespace foveate
