#include "src/cpu/backend.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "foveate/error.h"
#include "src/codegen/functor.h"
#include "src/cpu/append.h"
#include "src/cpu/backward.h"
#include "src/cpu/ends.h"
#include "src/cpu/forward.h"
#include "src/cpu/merge.h"
#include "src/cpu/parallel.h"
#include "src/cpu/planner.h"
#include "src/cpu/tile_mask.h"

namespace foveate::cpu {
namespace {

void write_line(const ListParams& list, i64 line) {
  const Tiling& tiling = list.plan.tiling;
  int count = 0;
  for (int index = 0; index < tiling.words_per_row(); ++index) {
    count += std::popcount(list.listed(line, index));
  }
  list.counts[line] = count;
  int* listed = list.indices + line * tiling.key_tiles;
  int* others = listed + count;
  for (int index = 0; index < tiling.words_per_row(); ++index) {
    const u32 word = list.listed(line, index);
    const int first = index * kTilesPerWord,
              blocks = std::min(kTilesPerWord, tiling.key_tiles - first);
    if (word == 0) {
      std::iota(others, others + blocks, first);
      others += blocks;
      continue;
    }
    for (int bit = 0; bit < blocks; ++bit) {
      *((word >> bit & 1) != 0 ? listed : others)++ = first + bit;
    }
  }
}

std::vector<TileWord> transposed(const std::vector<TileWord>& words, const Tiling& tiling) {
  const Tiling turned = tiling.transposed();
  std::vector<TileWord> result(word_count(turned));
  for (i64 at = 0; at < std::ssize(words); ++at) {
    for (u32 kept = words[at].kept; kept != 0; kept &= kept - 1) {
      const int bit = std::countr_zero(kept);
      const i64 row = at / tiling.words_per_row(), within = row % tiling.query_tiles;
      const i64 line = row / tiling.query_tiles * tiling.key_tiles +
                       at % tiling.words_per_row() * kTilesPerWord + bit;
      TileWord& word = result[line * turned.words_per_row() + within / kTilesPerWord];
      word.kept |= 1U << within % kTilesPerWord;
      word.full |= (words[at].full >> bit & 1) << within % kTilesPerWord;
    }
  }
  return result;
}

class CpuCall final : public Prepared {
 public:
  // Without `backward`, it is the forward pass.
  CpuCall(const VectorKernels& kernels, int threads, const Attention& call,
          const Backward* backward)
      : kernels_(kernels), threads_(threads), call_(call), backward_(backward) {}

  void run() const override {
    if (!call_.ends.any()) return run_with(call_, backward_);
    ClearedCopies copies;
    Attention call = call_;
    copies.replace(call.value, call.ends.keys);
    if (call.tangents != nullptr) {
      Tangents tangents = *call.tangents;
      copies.replace(tangents.value, call.ends.keys);
      call.tangents = &tangents;
      return run_with(call, nullptr);
    }
    if (backward_ == nullptr) return run_with(call, nullptr);
    Backward backward = *backward_;
    copies.replace(call.key, call.ends.keys);
    copies.replace(call.query, call.ends.queries),
        copies.replace(backward.d_out, call.ends.queries);
    run_with(call, &backward);
  }

  Explanation describe() const override {
    const bool forward = backward_ == nullptr;
    return {.backend = "cpu",
            .config = kernels_.name,
            .configs = cpu_instruction_sets(),
            .tile_queries = kTileQueries,
            .tile_keys = kTileKeys,
            .packed_heads = forward ? packable_heads(call_.problem(), kTileQueries) : 1,
            .source = forward ? emit_functor(*call_.mask.program, "Mask", false) + "\n" +
                                    emit_functor(*call_.score.program, "Score", false)
                              : emit_functor(*backward_->by_query.score.program, "Score", false),
            .why_config = call_.config.empty() ? "the best that this processor has" : "pinned"};
  }

 private:
  void run_with(const Attention& call, const Backward* backward) const {
    if (backward == nullptr) return run_forward(kernels_, call, threads_);
    run_backward(kernels_, call, *backward, threads_);
  }

  const VectorKernels& kernels_;
  int threads_;
  const Attention& call_;
  const Backward* backward_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Context& context) : watch_(context), threads_(context.threads) {}

  void tabulate(const TabulateParams& params) override {
    std::fill_n(params.table, params.tiling.rows() * params.tiling.key_tiles, kUnlisted);
    for (i64 row = 0; row < params.tiling.rows(); ++row) {
      for (const int kind : {0, 1}) params.enter(kind, row, 0, 1);
    }
  }

  std::vector<TileWord> classify(const BoundFunction& mask, const Tiling& tiling) override {
    if (word_count(tiling) == 0) return {};
    return cpu::classify(*kernels_, mask, tiling, threads_);
  }

  void flag_any_kept(const BoundFunction& mask, const Tiling& tiling, Alarm alarm,
                     Fault fault) override {
    if (std::ranges::any_of(classify(mask, tiling), &TileWord::kept)) alarm.raise(fault);
  }

  void flag_any_positive(const AnyPositiveParams& params) override { params.search(0, 1); }

  void zero(void* memory, std::size_t bytes) override { std::memset(memory, 0, bytes); }

  void write_lists(const BoundFunction& mask, const Tiling& tiling,
                   std::span<ListParams> lists) override {
    std::vector<TileWord> words = classify(mask, tiling), by_key = transposed(words, tiling);
    for (ListParams& list : lists) {
      list.plan.words = (list.by_key ? by_key : words).data();
      share_items(threads_, list.plan.tiling.rows(),
                  [&] { return [&](i64 line) { write_line(list, line); }; });
    }
  }

  void write_bits(const BoundFunction& mask, const MaskBits& bits) override {
    cpu::write_bits(*kernels_, mask, bits, threads_);
  }

  void merge(DType dtype, const MergeParams& params) override {
    run_merge(dtype, params, threads_);
  }

  void append(DType dtype, bool quantizes, const AppendParams& params) override {
    run_append(dtype, quantizes, params, threads_);
  }

  void write_segments(const SegmentParams& params) override { params.write(0, 1); }

  std::unique_ptr<Prepared> prepare(const Attention& call) override {
    return std::make_unique<CpuCall>(choose_kernels(call), threads_, call, nullptr);
  }

  std::unique_ptr<Prepared> prepare(const Attention& call, const Backward& backward) override {
    return std::make_unique<CpuCall>(choose_kernels(call), threads_, call, &backward);
  }

 private:
  // The call's masks are then planned with them too.
  const VectorKernels& choose_kernels(const Attention& call) {
    kernels_ = &best_kernels_for(call.query.dtype);
    if (call.config.empty()) return *kernels_;
    const auto supported = supported_kernels();
    const auto found = std::ranges::find(supported, call.config, &VectorKernels::name);
    if (found == supported.end()) throw unknown_config(call.config, cpu_instruction_sets());
    return *(kernels_ = *found);
  }

  Watch watch_;
  int threads_;
  const VectorKernels* kernels_ = supported_kernels().front();
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Context& context) {
  return std::make_unique<CpuBackend>(context);
}

}  // namespace foveate::cpu
