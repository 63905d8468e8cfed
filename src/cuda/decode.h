// Paged attention's short requests: decode_prepare.cpp makes their launch, and decode.cpp runs it.
#pragma once

#include "kernels/params/decode.h"
#include "src/cuda/queue.h"
#include "src/plan/backend.h"
#include "src/tune/choice.h"

namespace foveate::cuda {

struct DecodeProblem {
  Target target;
  ProgramRef mask, score;
  DType dtype;
  int head_size, value_size;
  int heads, key_heads;
  int requests, longest;
  int packed_rows;  // Or 0, if each request has rows of its own.
  int capacity, page_size;
  bool e4m3_keys, batch_invariant;
  bool leaves_room;  // For the long requests, which run at the same time.
  bool in_step;      // See StepPlans.

  bool operator==(const DecodeProblem&) const = default;

  int heads_per_key_head() const { return heads / key_heads; }
};
DecodeProblem problem_of(const Target& target, const Decode& call);

// If not, the forward loop takes the call.
bool decodes(const Target& target, const Decode& call);

inline bool is_deterministic(const DecodeProblem& problem) { return problem.batch_invariant; }
inline u64 hash_of(const DecodeProblem& problem) {
  return hash_numbers(problem.requests, problem.packed_rows, problem.capacity, problem.mask.id,
                      problem.score.id);
}

struct DecodeModule {
  DecodeShape shape;
  std::string source;
  jit::Resources resources;
  jit::Kernel plan, decode, merge;
};

struct DecodeLaunch : tune::Choice {
  std::shared_ptr<const DecodeModule> module;
  DecodeParams params{};  // As far as the problem decides them.
  i64 merging_warps = 0;
  ScratchLayout planned;  // What the planner writes, if there is one.
  Room<RequestPlan> plans;
  Room<int> members;
  Room<ListedTile> lists;
  ScratchLayout scratch;
  Room<std::byte> own_plan;  // For those, unless a step holds them.
  Room<Cuts> cuts;
  Room<float> statistics, sums;
};

DecodeLaunch make_launch(const DecodeProblem& problem, const tune::Config& config);
tune::Alternatives alternatives_to(const tune::Config& config, const DecodeProblem& problem);
Explanation describe(const DecodeLaunch& launch, const DecodeProblem& problem);

std::unique_ptr<PreparedDecode> prepare_decode(const Queue& queue, const Decode& call);

}  // namespace foveate::cuda
