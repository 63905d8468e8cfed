// Finds the choosers of each tile of keys, and deals them out to rounds and tasks.
#pragma once

#include "src/cuda/bundled/call.h"

namespace foveate::cuda::bundled {

struct InversionModule {
  jit::Kernel invert, judge, join;
};
std::shared_ptr<const InversionModule> inversion_module(const Target& target, DType dtype);

struct InversionWishes {
  int tile_keys;
  int grain, most_per_task;  // See InversionParams.
  int chunk_queries;         // At least.
};

// So many that a tile has this many choosers in each chunk, on average.
int chunk_for(const Call& call, int tile_keys, int choosers);

// Without memory, and with all chunks in one round.
InversionParams lay_out_inversion(const Call& call, const InversionWishes& wishes);
// As few rounds as keep within the call's budget.
void cut_into_rounds(const Call& call, i64 bytes_per_chunk, Chunks& chunks);

// Gives it its memory, and runs it.
void invert(const Queue& queue, const Call& call, InversionParams& params, bool with_places);

}  // namespace foveate::cuda::bundled
