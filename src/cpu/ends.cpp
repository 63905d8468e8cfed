#include "src/cpu/ends.h"

#include <cstring>

#include "src/common/dtype.h"

namespace foveate::cpu {

void ClearedCopies::replace(TensorView& tensor, End end) {
  const auto& sizes = tensor.sizes;
  const i64 real = end.within(static_cast<int>(sizes[2])), bytes = size_of(tensor.dtype);
  if (real == sizes[2]) return;
  const i64 streams = sizes[0] * sizes[1], run = tensor.strides[3] == 1 ? sizes[3] : 1;
  std::byte* to = copies_.emplace_back(streams * sizes[2] * sizes[3] * bytes).data();
  const auto* from = static_cast<const std::byte*>(tensor.data);
  for (i64 stream = 0; stream < streams; ++stream) {
    const i64 first = stream / sizes[1] * tensor.strides[0] + stream % sizes[1] * tensor.strides[1];
    for (i64 at = 0; at < real * sizes[3]; at += run) {
      const i64 entry =
          first + at / sizes[3] * tensor.strides[2] + at % sizes[3] * tensor.strides[3];
      std::memcpy(to + (stream * sizes[2] * sizes[3] + at) * bytes, from + entry * bytes,
                  run * bytes);
    }
  }
  tensor.data = to;
  tensor.strides = {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1};
}

}  // namespace foveate::cpu
