#include "src/cpu/backend.h"

#include <algorithm>
#include <cstring>

#include "foveate/error.h"
#include "src/codegen/functor.h"
#include "src/cpu/backward.h"
#include "src/cpu/forward.h"
#include "src/cpu/parallel.h"
#include "src/cpu/planner.h"

namespace foveate::cpu {
namespace {

void write_line(const ListParams& list, i64 line) {
  int* indices = list.indices + line * list.width();
  int written = 0;
  for (const bool listed : {true, false}) {
    for (int block = 0; block < list.width(); ++block) {
      if (list.holds(line, block) == listed) indices[written++] = block;
    }
    if (listed) list.counts[line] = written;
  }
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : threads_(threads) {}

  bool checks_values() const override { return true; }

  void read(void* to, const void* from, std::size_t bytes) override {
    std::memcpy(to, from, bytes);
  }

  bool tabulate(TabulateParams params) override {
    std::fill_n(params.table, params.tiling.rows() * params.tiling.key_tiles, kUnlisted);
    for (i64 row = 0; row < params.tiling.rows(); ++row) {
      if (!params.enter(0, row, 0, 1) || !params.enter(1, row, 0, 1)) return false;
    }
    return true;
  }

  std::vector<TileWord> classify(const BoundFunction& mask, const Tiling& tiling) override {
    if (word_count(tiling) == 0) return {};
    return cpu::classify(*kernels_, mask, tiling, threads_);
  }

  void write_lists(const BoundFunction& mask, const Tiling& tiling,
                   std::span<ListParams> lists) override {
    std::vector<TileWord> words = classify(mask, tiling);
    for (ListParams& list : lists) {
      list.plan = {tiling, words.data()};
      share_items(threads_, tiling.slices() * list.lines(),
                  [&] { return [&](i64 line) { write_line(list, line); }; });
    }
  }

  void prepare(const Attention& call) override {
    if (call.config.empty()) return;
    const auto supported = supported_kernels();
    const auto found = std::ranges::find(supported, call.config, &VectorKernels::name);
    if (found == supported.end()) throw unknown_config(call, cpu_instruction_sets());
    kernels_ = *found;
  }

  void attend(const Attention& call) override { run_forward(*kernels_, call, threads_); }

  Explanation describe(const Attention& call) override {
    return {.backend = "cpu",
            .config = kernels_->name,
            .configs = cpu_instruction_sets(),
            .tile_queries = kTileQueries,
            .tile_keys = kTileKeys,
            .packed_heads = packable_heads(call, kTileQueries),
            .source = emit_functor(*call.mask.program, "Mask", false) + "\n" +
                      emit_functor(*call.score.program, "Score", false)};
  }

  void differentiate(const Attention& call, const Backward& backward) override {
    prepare(call);
    run_backward(*kernels_, call, backward, threads_);
  }

  Explanation describe(const Attention& call, const Backward& backward) override {
    prepare(call);
    Explanation explanation = describe(call);
    explanation.packed_heads = 1;
    explanation.source = emit_functor(*backward.by_query.score.program, "Score", false);
    return explanation;
  }

 private:
  int threads_;
  const VectorKernels* kernels_ = supported_kernels().front();
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Context& context) {
  return std::make_unique<CpuBackend>(context.threads);
}

}  // namespace foveate::cpu
