#include "src/cuda/bundled/inversion.h"

#include "src/codegen/functor.h"
#include "src/common/lru_cache.h"
#include "src/cuda/instances.h"

namespace foveate::cuda::bundled {

std::shared_ptr<const InversionModule> inversion_module(const Target& target, DType dtype) {
  static auto& modules = *new LruCache<InversionModule>(kModulesKept);
  return modules.get(key_of(target, dtype), [&] {
    const jit::Binary& binary = jit::compile(instance("kernels/params/lists.h", element(dtype),
                                                      "kernels/selected/inversion_kernels.cuh"),
                                             target.arch);
    return std::make_shared<InversionModule>(
        InversionModule{kernel_of(target, binary, "foveate_invert", kInversionThreads),
                        kernel_of(target, binary, "foveate_judge", kJudgeThreads),
                        kernel_of(target, binary, "foveate_join", kJoinThreads)});
  });
}

int chunk_for(const Call& call, int tile_keys, int choosers) {
  const i64 tiles = ceil_div(call.selected.sight.keys, tile_keys);
  return static_cast<int>(
      std::min<i64>(choosers * tiles / call.tiles_per_query(tile_keys), call.selected.queries()));
}

InversionParams lay_out_inversion(const Call& call, const InversionWishes& wishes) {
  const int queries = call.selected.queries();
  InversionParams params{};
  params.lists = call.lists;
  Chunks& chunks = params.chunks;
  chunks.in_group = std::max(queries / round_up(wishes.chunk_queries, kInversionThreads), 1);
  chunks.queries = round_up(ceil_div(queries, chunks.in_group), kInversionThreads);
  chunks.in_group = ceil_div(queries, chunks.queries);
  chunks.count = chunks.in_round = static_cast<int>(call.streams()) * chunks.in_group;
  params.tile_keys = wishes.tile_keys;
  params.tiles = ceil_div(call.selected.sight.keys, wishes.tile_keys);
  params.tiles_per_query = call.tiles_per_query(wishes.tile_keys);
  params.grain = wishes.grain, params.most_per_task = wishes.most_per_task;
  const int choosers = std::min(chunks.queries, queries) * params.tiles_per_query,
            tiles = std::min(params.tiles, choosers);
  params.entries_per_chunk =
      round_up<i64>(choosers + i64{tiles} * (wishes.grain - 1), wishes.grain);
  params.tasks_per_chunk = tiles + choosers / wishes.most_per_task;
  return params;
}

void cut_into_rounds(const Call& call, i64 bytes_per_chunk, Chunks& chunks) {
  const i64 most = std::max<i64>(call.scratch_budget() / bytes_per_chunk, 1);
  chunks.in_round =
      static_cast<int>(ceil_div<i64>(chunks.count, ceil_div<i64>(chunks.count, most)));
}

void invert(const Queue& queue, const Call& call, InversionParams& params, bool with_places) {
  const i64 chunks = params.chunks.count;
  ScratchLayout layout;
  const auto entries = layout.reserve<Chooser>(chunks * params.entries_per_chunk);
  const auto tasks = layout.reserve<ChosenTile>(chunks * params.tasks_per_chunk);
  const auto counts = layout.reserve<Choosers::Counts>(params.chunks.rounds());
  const auto counters = layout.reserve<u32>(chunks * kInversionWarps * params.tiles);
  const auto places = layout.reserve<u32>(
      with_places ? chunks * params.chunks.queries * params.tiles_per_query : 0);
  const Scratch scratch = queue.take(layout);
  params.lists.choosers = {scratch[entries], scratch[tasks],
                           queue.zero(scratch[counts], counts.count)};
  params.counters = scratch[counters], params.places = scratch[places];
  queue.stream.launch(inversion_module(queue.target, call.selected.query.dtype)->invert, chunks,
                      &params);
}

}  // namespace foveate::cuda::bundled
