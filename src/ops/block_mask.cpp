#include "foveate/block_mask.h"

#include <vector>

#include "foveate/error.h"
#include "src/ops/backends.h"
#include "src/ops/checks.h"
#include "src/ops/index_faults.h"

namespace foveate {
namespace {

int* checked_output(const TensorView& tensor, const TensorView& wanted) {
  if (tensor.dtype != wanted.dtype || tensor.device != wanted.device ||
      tensor.sizes != wanted.sizes || (tensor.strides != wanted.strides && !is_empty(wanted))) {
    throw ValueError(concat("a list to fill must be a contiguous torch.int32 tensor of shape ",
                            shape_of(wanted), " on the call's device"));
  }
  return static_cast<int*>(tensor.data);
}

BoundFunction bind_checked(const Context& context, Backend& backend, const Function& mask,
                           MaskShape shape, const Tiling& tiling) {
  BoundFunction bound = bind(mask, Role::kMask, shape);
  if (word_count(tiling) > 0) {
    refuse_proven_faults({mask, bound}, Role::kMask, shape);
    Faults faults(context, Caller::kCreateBlockMask);
    search_for_faults(backend, faults, {mask, bound}, Role::kMask, shape);
  }
  return bound;
}

}  // namespace

void create_block_mask(const Context& context, const Function& mask, MaskShape shape,
                       const BlockMask& by_query, const BlockMask& by_key) {
  check_mask_shape(shape, by_query);
  check_function(context, mask, Role::kMask);
  const Tiling tiling = make_tiling(shape, by_query.block_queries, by_query.block_keys);
  std::vector<ListParams> lists;
  for (const BlockMask* side : {&by_query, &by_key}) {
    for (const BlockList* list : {&side->partial, side->full ? &*side->full : nullptr}) {
      if (list == nullptr) continue;
      const Tiling own = side == &by_key ? tiling.transposed() : tiling;
      ListParams params{
          {own}, nullptr, nullptr, side == &by_key, list != &side->partial, side->full.has_value()};
      const auto view = [&](std::initializer_list<i64> sizes) {
        return dense_view(nullptr, DType::kInt32, context.device, sizes);
      };
      params.counts =
          checked_output(list->counts, view({shape.batches, shape.heads, own.query_tiles}));
      params.indices = checked_output(
          list->indices, view({shape.batches, shape.heads, own.query_tiles, own.key_tiles}));
      lists.push_back(params);
    }
  }

  const auto backend = backend_for(context);
  backend->write_lists(bind_checked(context, *backend, mask, shape, tiling), tiling, lists);
}

std::vector<u32> classify_tiles(const Context& context, const Function& mask, MaskShape shape,
                                i64 tile_queries, i64 tile_keys) {
  check_mask_shape(shape, {tile_queries, tile_keys, {}, {}});
  check_function(context, mask, Role::kMask);
  const Tiling tiling = make_tiling(shape, tile_queries, tile_keys);
  if (word_count(tiling) == 0) return {};
  const auto backend = backend_for(context);
  const std::vector<TileWord> words =
      backend->classify(bind_checked(context, *backend, mask, shape, tiling), tiling);
  std::vector<u32> halves;
  halves.reserve(2 * words.size());
  for (const TileWord word : words) halves.insert(halves.end(), {word.kept, word.full});
  return halves;
}

MaskInputs inputs_of(const Function& mask) {
  const auto analysis = analyse(mask, Role::kMask);
  const Dependence dependence = analysis->typed.graph[analysis->result].dependence;
  return {(dependence & kOnBatch) != 0, (dependence & kOnHead) != 0};
}

}  // namespace foveate
