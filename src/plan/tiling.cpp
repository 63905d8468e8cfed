#include "src/plan/tiling.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "src/codegen/functor.h"

namespace foveate {
namespace {

IndexTensor index_tensor(const TensorView& tensor) {
  IndexTensor result{tensor.data, {}, tensor.dtype == DType::kInt64};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    result.strides[axis] = tensor.sizes[axis] == 1 ? 0 : tensor.strides[axis];
  }
  return result;
}

TabulateParams::List list_of(const BlockList& list) {
  return {index_tensor(list.counts), index_tensor(list.indices), list.indices.sizes[3]};
}

constexpr i64 kBytesPerSlot = MaskBits::kTile * sizeof(u64);

i64 plan_bytes(const Tiling& tiling) {
  return word_count(tiling) * i64{sizeof(TileWord) + sizeof(u32)} + i64{sizeof(u32)};
}

}  // namespace

Tiling make_tiling(MaskShape shape, i64 tile_queries, i64 tile_keys) {
  const auto narrow = [](i64 size) {
    return static_cast<int>(std::min<i64>(size, std::numeric_limits<int>::max()));
  };
  return {narrow(shape.batches),
          narrow(shape.heads),
          narrow(shape.queries),
          narrow(shape.keys),
          narrow(tile_queries),
          narrow(tile_keys),
          narrow(ceil_div(shape.queries, tile_queries)),
          narrow(ceil_div(shape.keys, tile_keys))};
}

Tiling shared_tiling(Dependence varies, MaskShape shape, RowOrder rows, int tile_keys) {
  if ((varies & kOnBatch) == 0) shape.batches = 1;
  if ((varies & kOnHead) == 0) shape.heads = 1;
  Tiling tiling = make_tiling(shape, rows.tile_rows, tile_keys);
  tiling.line = rows.line, tiling.is_cut = int{rows.is_cut};
  tiling.query_tiles = rows.count_tiles(tiling.queries);
  return tiling;
}

MaskBits mask_bits_in(void* memory, i64 bytes, const BoundFunction& mask, MaskShape shape) {
  const Tiling tiling = shared_tiling(mask, shape, {MaskBits::kTile, 0}, MaskBits::kTile);
  const i64 words = word_count(tiling), slots = (bytes - plan_bytes(tiling)) / kBytesPerSlot;
  if (mask.always_true || is_short(*mask.program) || words == 0 || slots <= 0) return {};
  auto* tiles = static_cast<u64*>(memory);
  auto* plan = reinterpret_cast<TileWord*>(tiles + slots * MaskBits::kTile);
  auto* used = reinterpret_cast<u32*>(plan + words);
  return {{tiling, plan}, used, used + 1, tiles, static_cast<u32>(slots)};
}

i64 bytes_for_mask_bits(const Tiling& tiling) {
  const i64 tiles = std::min(tiling.rows(), kMostMaskBitsBytes) * tiling.key_tiles;
  return tiles > kMostMaskBitsBytes / kBytesPerSlot
             ? kMostMaskBitsBytes
             : std::min(plan_bytes(tiling) + tiles * kBytesPerSlot, kMostMaskBitsBytes);
}

TileCounts count_tiles(std::span<const TileWord> words, const Tiling& tiling, MaskShape shape) {
  i64 kept = 0, full = 0;
  for (const TileWord word : words) {
    kept += std::popcount(word.kept);
    full += std::popcount(word.full);
  }
  const i64 users = shape.batches * shape.heads / tiling.slices();
  return {(tiling.rows() * tiling.key_tiles - kept) * users, (kept - full) * users, full * users};
}

TabulateParams tabulation_of(const BlockMask& blocks, MaskShape shape) {
  const BlockList& full = blocks.full ? *blocks.full : blocks.partial;
  const auto widest = [&](int axis) {
    return std::max(blocks.partial.counts.sizes[axis], full.counts.sizes[axis]);
  };
  const MaskShape listed{widest(0), widest(1), shape.queries, shape.keys};
  TabulateParams params{make_tiling(listed, blocks.block_queries, blocks.block_keys),
                        {list_of(blocks.partial), list_of(full)},
                        nullptr,
                        {}};
  if (!blocks.full) params.lists[1].width = -1;
  return params;
}

Function conjunction(Function first, const Function& second) {
  const int other = first.add_function(second) + second.result;
  first.result = first.add(Op::kAnd, first.result, other);
  return first;
}

Function with_block_table(const Function& mask, const TabulateParams& table, int device) {
  const Tiling& blocks = table.tiling;
  Function joined = mask;
  int entry = joined.add_tensor(
      dense_view(table.table, DType::kUInt8, device,
                 {blocks.batches, blocks.heads, blocks.query_tiles, blocks.key_tiles}));
  // Sizes stay numbers, so that a shared axis needs no kernel of its own.
  for (const auto& [axis, size] :
       {std::pair{Op::kBatch, blocks.batches}, {Op::kHead, blocks.heads}}) {
    const int position = joined.add(axis);
    entry = joined.add(Op::kSubscript, entry,
                       joined.add(Op::kMinimum, position, joined.add_integer(size - 1)));
  }
  for (const auto& [axis, size] :
       {std::pair{Op::kQuery, blocks.tile_queries}, {Op::kKey, blocks.tile_keys}}) {
    const int position = joined.add(axis);
    entry = joined.add(Op::kSubscript, entry,
                       joined.add(Op::kFloorDivide, position, joined.add_constant(size)));
  }
  const int full = joined.add(Op::kEqual, entry, joined.add_constant(kListedFull));
  const int listed = joined.add(Op::kNotEqual, entry, joined.add_constant(kUnlisted));
  joined.result = joined.add(Op::kOr, full, joined.add(Op::kAnd, listed, mask.result));
  return joined;
}

}  // namespace foveate
