#include "foveate/tensor.h"

#include <algorithm>

#include "foveate/error.h"
#include "src/common/text.h"

namespace foveate {

TensorView dense_view(void* data, DType dtype, int device,
                      std::initializer_list<std::int64_t> sizes) {
  if (sizes.size() > kMaxRank) {
    throw ValueError(
        concat("a tensor has ", sizes.size(), " axes but must have at most ", kMaxRank));
  }
  TensorView view{data, dtype, device, static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, view.sizes.begin());
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; stride *= view.sizes[axis--]) {
    view.strides[axis] = stride;
  }
  return view;
}

}  // namespace foveate
