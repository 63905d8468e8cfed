#include "src/cpu/tile_mask.h"

#include <algorithm>
#include <bit>

#include "src/cpu/buffer.h"
#include "src/cpu/parallel.h"
#include "src/cpu/planner.h"

namespace foveate::cpu {

static_assert(kTileQueries == MaskBits::kTile && kTileKeys == MaskBits::kTile);

void write_bits(const VectorKernels& kernels, const BoundFunction& mask, const MaskBits& bits,
                int threads) {
  const Tiling& tiling = bits.plan.tiling;
  const std::vector<TileWord> words = classify(kernels, mask, tiling, threads);
  *bits.used = 0;
  for (std::size_t index = 0; index < words.size(); ++index) {
    bits.plan.words[index] = words[index];
    bits.first_slots[index] = *bits.used;
    *bits.used += std::popcount(words[index].kept & ~words[index].full);
  }
  share_items(threads, tiling.rows(), [&] {
    return [&, function = TileFunction(kernels, mask, false),
            kept = Buffer<int>(kTileEntries)](i64 row) mutable {
      const auto slice = static_cast<int>(row / tiling.query_tiles),
                 query_tile = static_cast<int>(row % tiling.query_tiles);
      const int batch = slice / tiling.heads, head = slice % tiling.heads;
      const TileRows rows(batch, head, 1, query_tile * kTileQueries, tiling.queries_in(query_tile),
                          kTileQueries);
      function.move_to(rows);
      for_each_tile(bits.plan, batch, head, 1, query_tile, [&](int first_key, int keys, bool) {
        u64* to = bits.tile_at(batch, head, rows.queries[0], first_key).keys;
        if (to == nullptr) return;
        function.evaluate(first_key, keys, nullptr, kept.data());
        for (int key = 0; key < kTileKeys; ++key) {
          const int* lanes = &kept[i64{std::min(key, keys - 1)} * kTileQueries];
          to[key] = 0;
          for (int lane = 0; lane < kTileQueries; ++lane) to[key] |= u64{lanes[lane] != 0} << lane;
        }
      });
    };
  });
}

TileMask::TileMask(const VectorKernels& kernels, const BoundFunction& mask, const MaskBits& bits,
                   bool packed)
    : function_(kernels, mask, packed),
      bits_(packed && bits.plan.tiling.heads > 1 ? MaskBits{} : bits) {}

void TileMask::move_to(const TileRows& rows) {
  rows_ = &rows;
  function_.move_to(rows);
  for (int lane = 0; bits_.given() && lane < rows.width; ++lane) {
    const u64 bit = u64{1} << rows.queries[lane] % kTileQueries;
    low_[lane] = static_cast<u32>(bit), high_[lane] = static_cast<u32>(bit >> 32);
  }
}

void TileMask::evaluate(int first_key, int keys, int* kept) {
  const MaskBits::Tile tile =
      bits_.given() ? bits_.tile_at(rows_->batch, rows_->heads[0], rows_->queries[0], first_key)
                    : MaskBits::Tile{};
  if (!tile.known) return function_.evaluate(first_key, keys, nullptr, kept);
  const int width = rows_->width;
  for (int key = 0; key < keys; ++key, kept += width) {
    const u64 queries = tile.queries_of(key);
    const auto low = static_cast<u32>(queries), high = static_cast<u32>(queries >> 32);
    for (int lane = 0; lane < width; ++lane) {
      kept[lane] = int{((low & low_[lane]) | (high & high_[lane])) != 0};
    }
  }
}

}  // namespace foveate::cpu
