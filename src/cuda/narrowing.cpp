#include "src/cuda/narrowing.h"

#include <limits>

#include "src/common/text.h"

namespace foveate::cuda {
namespace {

// In keys, over all heads. A table may be far wider than its requests are long, so with pages there
// is room only for what the cache holds, or a gibibyte if that is more.
i64 room_for(const Attention& call, const NarrowingShape& shape, i64 batches) {
  constexpr i64 kLeastBytes = i64{1} << 30;
  const i64 tile = shape.tile_keys, heads = call.key.sizes[1];
  i64 room = batches * heads * round_up(call.shape.keys, tile);
  if (shape.paged) {
    const i64 cached = (call.key.sizes[0] * call.key.sizes[2] + batches * tile) * heads;
    const i64 least = kLeastBytes / (shape.key_columns() + shape.value_columns());
    room = std::min(room, round_up(std::max(cached, least), tile));
  }
  return room;
}

Varlen rows_in_order(const Attention& call) {
  const auto [batches, heads, queries, keys] = call.shape;
  return call.varlen.value_or(Varlen{nullptr, {heads * queries, queries, 1}});
}

}  // namespace

NarrowingShape narrowing_for(const ForwardProblem& problem, const ForwardShape& loop) {
  return {problem.head_size,       problem.value_size, loop.tile_keys,
          loop.shares_key_scale(), problem.paged(),    problem.e4m3_keys};
}

NarrowedCall narrow(const Queue& queue, const NarrowingModule& module, const Attention& call,
                    const ForwardParams& params) {
  const NarrowingShape& shape = module.shape;
  const bool shared = !shape.paged && call.key.strides[0] == 0 && call.value.strides[0] == 0;
  const i64 batches = shared ? 1 : call.query.sizes[0], key_heads = call.key.sizes[1],
            streams = batches * key_heads, room = room_for(call, shape, batches),
            keys = room + shape.tile_keys, columns = shape.key_columns();
  if (const i64 most = std::max(keys, call.rows()); most > std::numeric_limits<int>::max()) {
    throw ValueError(
        concat("this call has ", most,
               " queries or keys over all heads but must have fewer than 2^31 in fp8"));
  }
  const Varlen varlen = rows_in_order(call);
  const auto& sizes = call.query.sizes;
  const i64 rows =
      1 + varlen.lse_index(static_cast<int>(sizes[0] - 1), static_cast<int>(sizes[1] - 1),
                           static_cast<int>(sizes[2] - 1));

  ScratchLayout layout;
  const auto terms = layout.reserve<QueryTerms>(rows);
  const auto places = layout.reserve<KeyStream>(streams + 1);
  const auto scales = layout.reserve<GroupScales>(keys / kGroupKeys);
  const auto query_bytes = layout.reserve<u8>(rows * columns),
             key_bytes = layout.reserve<u8>(keys * columns),
             value_bytes = layout.reserve<u8>(keys * shape.value_columns());
  const auto centres = layout.reserve<float>(streams * columns),
             value_scales = layout.reserve<float>(streams);
  const Scratch scratch = queue.take(layout);

  const auto count = [](i64 number) { return static_cast<int>(number); };
  const NarrowingParams narrowing{params.query_rows,
                                  params.key_rows,
                                  params.value_rows,
                                  varlen,
                                  params.pages,
                                  call.ends.keys,
                                  count(call.shape.batches),
                                  count(call.shape.heads),
                                  count(call.shape.queries),
                                  count(call.shape.keys),
                                  count(key_heads),
                                  count(streams),
                                  count(room),
                                  call.paged_keys.alarm,
                                  {scratch[terms], scratch[places], shared ? 0 : count(key_heads),
                                   scratch[value_bytes], scratch[scales]},
                                  scratch[query_bytes],
                                  scratch[key_bytes],
                                  scratch[centres],
                                  scratch[value_scales]};
  constexpr i64 kBlocksPerSm = 8;
  const i64 tiles = room / shape.tile_keys;
  queue.stream.launch(module.sample, streams, &narrowing);
  queue.stream.launch(
      module.keys,
      shape.paged ? std::min(tiles, kBlocksPerSm * queue.target.multiprocessors) : tiles,
      &narrowing);
  queue.stream.launch(module.queries, ceil_div<i64>(call.rows(), kQueryThreads / shape.lanes()),
                      &narrowing);

  const auto pairs = [&](u8* bytes, std::initializer_list<i64> extent) {
    return dense_view(bytes, DType::kInt16, call.query.device, extent);
  };
  TensorView query = pairs(narrowing.query_bytes, {sizes[0], sizes[1], sizes[2], columns / 2});
  for (int axis = 0; axis < 3; ++axis) query.strides[axis] = varlen.lse_strides[axis] * columns / 2;
  return {narrowing.to, query, pairs(narrowing.key_bytes, {1, 1, keys, columns / 2})};
}

}  // namespace foveate::cuda
