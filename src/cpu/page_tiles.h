// Brings a paged cache's rows together, one tile at a time, for products that take a dense tensor.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "src/cpu/pair_tiles.h"
#include "src/plan/work.h"

namespace foveate::cpu {

class PageTiles {
 public:
  PageTiles(const VectorKernels& kernels, const Attention& paged)
      : paged_(paged), call_(paged), keys_(bytes_for(paged.key)), values_(bytes_for(paged.value)) {
    call_.key = tile_like(paged.key, keys_), call_.value = tile_like(paged.value, values_);
    if (uses_pairs(kernels, paged.query.dtype)) turned_.emplace(*kernels.pairs, call_.value, 0, 1);
  }

  // Its key and value are the tile.
  const Attention& call() const { return call_; }
  const TurnedTensor* turned_values() const { return turned_ ? &*turned_ : nullptr; }

  // `keys.batch` is the request, which has `length` keys. It returns where they lie in `call()`.
  // Those that none of the `width` lanes has `kept`, if that is given, become zeros: they may be
  // NaN, or their page may not exist.
  KeyTile fetch(KeyTile keys, int length, const int* kept, int width) const {
    const Pages& pages = paged_.paged_keys.pages;
    for (int row = 0; row < keys.count; ++row) {
      const u32 key = keys.first + row;
      if (keys.first + row < length - kRowsAhead) {
        const KeyPlace later = pages.place(keys.batch, key + kRowsAhead);
        prefetch_row(paged_.key, later, keys.head);
        prefetch_row(paged_.value, later, keys.head);
      }
      KeyPlace at = pages.place(keys.batch, key);
      if (kept != nullptr && std::count(kept + row * width, kept + (row + 1) * width, 0) == width) {
        at.page = -1;
      } else if (at.page < 0) {
        pages.checked(keys.batch, key / pages.size, paged_.paged_keys.alarm);
      }
      copy_row(paged_.key, at, keys.head, call_.key, row);
      copy_row(paged_.value, at, keys.head, call_.value, row);
    }
    return {0, 0, 0, keys.count};
  }

 private:
  static constexpr int kRowsAhead = 16, kLineBytes = 64;

  // Tiles have the query's dtype, which holds any e4m3 value exactly.
  std::size_t bytes_for(const TensorView& cache) const {
    return kTileKeys * cache.sizes[3] * size_of(paged_.query.dtype);
  }
  TensorView tile_like(const TensorView& cache, const Buffer<std::byte>& memory) const {
    return dense_view(memory.data(), paged_.query.dtype, kCpu, {1, 1, kTileKeys, cache.sizes[3]});
  }
  // One head's rows lie too far apart for the processor to see them coming.
  // GCC drops calls to a function that only prefetches.
  [[gnu::always_inline]] static void prefetch_row(const TensorView& cache, KeyPlace at, int head) {
    const auto* row = row_of<std::byte>(cache, std::max(at.page, 0), head, at.row);
    const i64 bytes = cache.sizes[3] * size_of(cache.dtype);
    for (i64 line = 0; line < bytes; line += kLineBytes) __builtin_prefetch(row + line, 0, 2);
  }
  static void copy_row(const TensorView& cache, KeyPlace at, int head, const TensorView& tile,
                       int row) {
    auto* to = row_of<std::byte>(tile, 0, 0, row);
    const i64 bytes = size_of(tile.dtype), run = cache.strides[3] == 1 ? cache.sizes[3] : 1;
    if (at.page < 0) {
      std::memset(to, 0, cache.sizes[3] * bytes);
      return;
    }
    const auto* from = row_of<std::byte>(cache, at.page, head, at.row);
    if (cache.dtype != tile.dtype) {
      return with_float_type(tile.dtype, [&]<class Stored>() {
        widen_row(reinterpret_cast<Stored*>(to), from, cache.sizes[3], cache.strides[3]);
      });
    }
    for (i64 column = 0; column < cache.sizes[3]; column += run) {
      std::memcpy(to + column * bytes, from + column * cache.strides[3] * bytes, run * bytes);
    }
  }

  template <class Stored>
  static void widen_row(Stored* to, const std::byte* e4m3, i64 columns, i64 stride) {
    static const auto kWidened = [] {
      std::array<Stored, 256> all{};
      for (u8 bits = 0; Stored& value : all) value = encode<Stored>(decode(Float8E4M3{bits++}));
      return all;
    }();
    for (i64 i = 0; i < columns; ++i) to[i] = kWidened[static_cast<u8>(e4m3[i * stride])];
  }

  const Attention& paged_;
  Attention call_;
  Buffer<std::byte> keys_, values_;
  std::optional<TurnedTensor> turned_;
};

}  // namespace foveate::cpu
