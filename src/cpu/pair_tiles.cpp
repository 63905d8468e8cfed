#include "src/cpu/pair_tiles.h"

#include "src/cpu/parallel.h"

namespace foveate::cpu {

void PaddedRows::set(int index, const u16* from, i64 stride) const {
  u16* to = row(index);
  if (stride == 1) {
    std::copy_n(from, columns_, to);
  } else {
    for (int i = 0; i < columns_; ++i) to[i] = from[i * stride];
  }
}

const u16* PaddedRows::of_lanes(const TensorView& tensor, const TileRows& rows) const {
  for (int lane = 0; lane < rows.width; ++lane) {
    set(lane, row_of<u16>(tensor, rows.batch, rows.heads[lane], rows.queries[lane]),
        tensor.strides[3]);
  }
  return row(0);
}

const u16* PaddedRows::of_keys(const TensorView& tensor, KeyTile keys) const {
  const u16* from = row_of<u16>(tensor, keys.batch, keys.head, keys.first);
  if (columns_ == size && tensor.strides[3] == 1 && tensor.strides[2] == size &&
      keys.count % kPairLines == 0) {
    return from;
  }
  for (int i = 0; i < keys.count; ++i) set(i, from + i * tensor.strides[2], tensor.strides[3]);
  return row(0);
}

TurnedTensor::TurnedTensor(const PairKernels& kernels, const TensorView& tensor, i64 steps,
                           int threads)
    : kernels_(kernels),
      tensor_(tensor),
      batches_(tensor.strides[0] == 0 ? 1 : tensor.sizes[0]),
      tiles_(ceil_div<i64>(tensor.sizes[2], kTileKeys)),
      tile_size_(kTileKeys * round_up<i64>(tensor.sizes[3], kPairDepth)) {
  // Fresh memory costs about as much as turning a tile that many times.
  constexpr i64 kLeastReads = 8;
  const i64 heads = tensor.sizes[1], count = batches_ * heads * tiles_;
  if (steps / kLeastReads < count) return;
  u16* turned = turned_.emplace(count * tile_size_).data();
  share_items(threads, count, [&] {
    return [&, reader = Reader(*this)](i64 tile) {
      const i64 stream = tile / tiles_, first = tile % tiles_ * kTileKeys;
      reader.turn(turned + tile * tile_size_,
                  {static_cast<int>(stream / heads), static_cast<int>(stream % heads),
                   static_cast<int>(first),
                   static_cast<int>(std::min<i64>(kTileKeys, tensor.sizes[2] - first))});
    };
  });
}

TurnedTensor::Reader::Reader(const TurnedTensor& source)
    : source_(source),
      rows_(static_cast<int>(source.tensor_.sizes[3])),
      turner_(source.kernels_, rows_.size),
      spare_(source.tile_size_) {}

void TurnedTensor::Reader::turn(u16* to, KeyTile keys) const {
  turner_(to, rows_.of_keys(source_.tensor_, keys), keys.count, rows_.size);
}

const u16* TurnedTensor::Reader::tile(KeyTile keys) const {
  if (!source_.turned_) {
    turn(spare_.data(), keys);
    return spare_.data();
  }
  const i64 stream = keys.batch % source_.batches_ * source_.tensor_.sizes[1] + keys.head;
  return source_.turned_->data() +
         (stream * source_.tiles_ + keys.first / kTileKeys) * source_.tile_size_;
}

}  // namespace foveate::cpu
