// Between tensors and the fp32 tiles that the vector kernels take.
#pragma once

#include <cstddef>

#include "src/cpu/tile_function.h"

namespace foveate::cpu {

struct KeyTile {
  int batch, head, first, count;
};

template <class T>
T* row_of(const TensorView& tensor, i64 batch, i64 head, i64 row) {
  const i64 offset = batch * tensor.strides[0] + head * tensor.strides[1] + row * tensor.strides[2];
  return reinterpret_cast<T*>(static_cast<std::byte*>(tensor.data) +
                              offset * size_of(tensor.dtype));
}

// Writes [column][lane].
inline void read_lanes(const TensorView& tensor, const TileRows& rows, float* to) {
  with_float_type(tensor.dtype, [&]<class Stored>() {
    for (int lane = 0; lane < rows.width; ++lane) {
      const Stored* from = row_of<Stored>(tensor, rows.batch, rows.heads[lane], rows.queries[lane]);
      for (int i = 0; i < tensor.sizes[3]; ++i) {
        to[i * rows.width + lane] = decode(from[i * tensor.strides[3]]);
      }
    }
  });
}

// The tensor's last axis is dense.
inline void write_row(const TensorView& tensor, i64 batch, i64 head, i64 row, const float* from,
                      int stride, float factor) {
  with_float_type(tensor.dtype, [&]<class Stored>() {
    auto* to = row_of<Stored>(tensor, batch, head, row);
    for (int i = 0; i < tensor.sizes[3]; ++i) to[i] = encode<Stored>(from[i * stride] * factor);
  });
}

// In place if they are dense fp32 already. Rows that lie apart would evict each other.
inline const float* dense_rows(const VectorKernels& kernels, const TensorView& tensor, KeyTile keys,
                               float* spare) {
  const auto* from = row_of<float>(tensor, keys.batch, keys.head, keys.first);
  const int columns = static_cast<int>(tensor.sizes[3]);
  if (tensor.dtype == DType::kFloat32 && tensor.strides[3] == 1 && tensor.strides[2] == columns) {
    return from;
  }
  kernels.widen(spare, from, tensor.dtype, keys.count, columns, tensor.strides[2],
                tensor.strides[3]);
  return spare;
}

}  // namespace foveate::cpu
