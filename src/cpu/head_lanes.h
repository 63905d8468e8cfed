// One query's heads as the lanes of tiles: a line of lanes for each column, in blocks of heads.
#pragma once

#include <algorithm>

#include "src/cpu/buffer.h"
#include "src/cpu/tile_data.h"

namespace foveate::cpu {

struct HeadBlock {
  int first, heads, width;
};

template <class Visit>
void for_each_block(const VectorKernels& kernels, int heads, Visit visit) {
  for (int first = 0; first < heads; first += kTileQueries) {
    const int count = std::min(kTileQueries, heads - first);
    visit(HeadBlock{first, count, round_up(count, kernels.lanes)});
  }
}

class HeadLanes {
 public:
  HeadLanes(const VectorKernels& kernels, int heads, int columns)
      : kernels_(kernels),
        heads_(heads),
        columns_(columns),
        lanes_(i64{round_up(heads, kernels.lanes)} * columns),
        rows_(i64{kBand} * columns) {
    clear();
  }

  float* of(HeadBlock block) const { return &lanes_[i64{block.first} * columns_]; }
  void clear() { std::fill_n(lanes_.data(), i64{round_up(heads_, kernels_.lanes)} * columns_, 0); }

  // From [batch][query][head][column]. Lanes past the last head stay zero.
  void read(const TensorView& tensor, i64 batch, i64 query, int first_head) {
    for_each_block(kernels_, heads_, [&](HeadBlock block) {
      for (int first = 0; first < block.heads; first += kBand) {
        const int count = std::min(kBand, block.heads - first);
        kernels_.widen(rows_.data(),
                       row_of<void>(tensor, batch, query, first_head + block.first + first),
                       tensor.dtype, count, columns_, tensor.strides[2], 1);
        float* to = of(block) + first;
        for (int column = 0; column < columns_; ++column, to += block.width) {
          for (int head = 0; head < count; ++head) to[head] = rows_[head * columns_ + column];
        }
      }
    });
  }

  // Writes one head's columns times `factor` as row `row` of a contiguous matrix.
  void write(HeadBlock block, int lane, float factor, void* matrix, DType dtype, i64 row) const {
    write_row(dense_view(matrix, dtype, kCpu, {1, 1, row + 1, columns_}), 0, 0, row,
              of(block) + lane, block.width, factor);
  }

  // to[key][lane] = the product of the key's row and the lane's head
  void multiply(HeadBlock block, const float* rows, int row_size, int keys, float* to) const {
    kernels_.multiply({to, nullptr, rows, row_size, 1, of(block), keys, columns_, block.width});
  }

  // Multiplies each head by its `carry`, and adds the keys' rows times weights[key][lane].
  void accumulate(HeadBlock block, const float* carry, const float* rows, int row_size, int keys,
                  const float* weights) {
    kernels_.multiply({of(block), carry, rows, 1, row_size, weights, columns_, keys, block.width});
  }

 private:
  static constexpr int kBand = 8;  // Heads that are transposed together.

  const VectorKernels& kernels_;
  int heads_, columns_;
  Buffer<float> lanes_, rows_;
};

}  // namespace foveate::cpu
