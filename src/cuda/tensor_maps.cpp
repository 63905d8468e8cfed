#include "src/cuda/tensor_maps.h"

#include <vector>

#include "src/common/dtype.h"
#include "src/common/hash.h"
#include "src/jit/driver.h"

namespace foveate::cuda {
namespace {

constexpr int kAlignment = 16;

// A map follows from its description alone, and allocators hand out the same addresses again and
// again, so most calls need not ask the driver.
const TensorMap& encoded(const jit::TiledTensor& tensor) {
  struct Entry {
    TensorMap map;
    jit::TiledTensor of;
  };
  constexpr int kIndexBits = 8;
  thread_local std::vector<Entry> recent(1 << kIndexBits);
  constexpr u64 kGoldenRatio = 0x9e3779b97f4a7c15;  // It takes every bit to the top.
  const u64 hash = hash_numbers(reinterpret_cast<u64>(tensor.data), tensor.box[1]) * kGoldenRatio;
  Entry& entry = recent[hash >> (64 - kIndexBits)];
  if (entry.of != tensor) {
    entry.of = {};  // In case the driver refuses.
    jit::encode_tensor_map(&entry.map, tensor);
    entry.of = tensor;
  }
  return entry.map;
}

}  // namespace

bool tma_can_address(const TensorView& tensor) {
  constexpr i64 kStrideLimit = i64{1} << 40;
  for (int axis = 0; axis < 3; ++axis) {
    const i64 bytes = tensor.strides[axis] * size_of(tensor.dtype);
    if (tensor.sizes[axis] > 1 && (bytes % kAlignment != 0 || bytes < 0 || bytes >= kStrideLimit)) {
      return false;
    }
  }
  return reinterpret_cast<u64>(tensor.data) % kAlignment == 0 &&
         (tensor.strides[3] == 1 || tensor.sizes[3] == 1);
}

bool tma_can_store(const TensorView& tensor) {
  return tma_can_address(tensor) && tensor.sizes[3] * size_of(tensor.dtype) % kAlignment == 0;
}

TensorMap tensor_map(const TensorView& tensor, int rows, int heads) {
  jit::TiledTensor tiled{
      tensor.data, {}, {}, {kSlabColumns, static_cast<u32>(rows), static_cast<u32>(heads), 1}};
  for (int axis = 0; axis < 4; ++axis) tiled.sizes[3 - axis] = tensor.sizes[axis];
  for (int axis = 0; axis < 3; ++axis) {
    tiled.byte_strides[2 - axis] =
        tensor.sizes[axis] > 1 ? tensor.strides[axis] * i64{sizeof(u16)} : kAlignment;
  }
  return encoded(tiled);
}

TensorMap bias_map(const ReadyBias& bias, int rows, int columns) {
  TensorView in_units = bias.tensor;
  const int units = size_of(in_units.dtype) / 2;
  in_units.sizes[3] *= units;
  for (int axis = 0; axis < 3; ++axis) in_units.strides[axis] *= units;
  return tensor_map(in_units, bias.along_columns ? rows : columns);
}

Repacking repacking_of(const TensorView& tensor) {
  const int bytes = size_of(tensor.dtype);
  const i64 row_stride = round_up<i64>(tensor.sizes[3], kAlignment / bytes);
  Repacking repacking{
      {static_cast<const u8*>(tensor.data), nullptr, {}, {}, row_stride * bytes, bytes}, tensor, 1};
  repacking.copy.data = nullptr;
  repacking.copy.strides[3] = 1;
  for (int axis = 3; axis >= 0; --axis) {
    const bool broadcast = axis < 3 && tensor.strides[axis] == 0;
    repacking.params.sizes[axis] = broadcast ? 1 : tensor.sizes[axis];
    repacking.params.strides[axis] = tensor.strides[axis] * bytes;
    if (axis == 3) continue;
    repacking.copy.strides[axis] = broadcast ? 0 : repacking.rows * row_stride;
    repacking.rows *= repacking.params.sizes[axis];
  }
  return repacking;
}

}  // namespace foveate::cuda
