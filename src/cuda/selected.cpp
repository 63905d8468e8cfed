#include "src/cuda/selected.h"

#include "src/cuda/bundled/route.h"
#include "src/cuda/gather.h"
#include "src/cuda/prepare.h"

namespace foveate::cuda {
namespace {

// Each query gathers its own keys. It takes every call.
class GatherRoute final : public SelectedRoute {
  bool takes(const Target&, const Selected&, const SelectedBackward*) const override {
    return true;
  }

  void attend(const Queue& queue, const Selected& call, const BlockSets& sets) const override {
    const Gather gather = gather_of(call, sets);
    run(queue, *prepare(queue.context, problem_of(queue.target, gather, GatherJob::kAttend)),
        gather, SparseResults{call.out.data, call.lse});
  }

  void differentiate(const Queue& queue, const Selected& call, const BlockSets& sets,
                     const SelectedBackward& backward) const override {
    const Gather gather = gather_of(call, sets);
    run(queue, *prepare(queue.context, problem_of(queue.target, gather, GatherJob::kDifferentiate)),
        gather, gather_gradients_of(call, backward));
  }

  Explanation describe(const Queue& queue, const Selected& call,
                       const SelectedBackward* backward) const override {
    const GatherProblem problem = problem_for(queue, call, backward);
    return cuda::describe(*prepare(queue.context, problem), problem);
  }

  void survey(const Queue& queue, const Selected& call,
              const SelectedBackward* backward) const override {
    if (call.rows() > 0) cuda::survey(queue.context, problem_for(queue, call, backward));
  }

  static GatherProblem problem_for(const Queue& queue, const Selected& call,
                                   const SelectedBackward* backward) {
    return problem_of(queue.target, gather_of(call, call.sets()),
                      backward != nullptr ? GatherJob::kDifferentiate : GatherJob::kAttend);
  }
};
constexpr GatherRoute kGatherRoute;

}  // namespace

const SelectedRoute& route_for(const Target& target, const Selected& call,
                               const SelectedBackward* backward) {
  // The only list of them, fastest first.
  static const std::array<const SelectedRoute*, 2> routes{&bundled::route(), &kGatherRoute};
  if (call.rows() == 0 || call.sight.keys == 0 || call.count == 0) return kGatherRoute;
  return **std::ranges::find_if(
      routes, [&](const SelectedRoute* route) { return route->takes(target, call, backward); });
}

BlockSets make_sets(const Queue& queue, const Selected& call) {
  SetsParams params{call.lists, call.sight, call.sets()};
  BlockSets& sets = params.sets;
  if (sets.sets() == 0) return sets;
  ScratchLayout layout;
  const Room<int> blocks = layout.reserve<int>(sets.sets() * sets.count);
  const Room<int> lengths = layout.reserve<int>(sets.sets());
  const Scratch scratch = queue.take(layout);
  sets.blocks = scratch[blocks], sets.lengths = scratch[lengths];
  queue.stream.launch(sets_module(queue.target).kernel,
                      ceil_div<i64>(sets.sets(), kSetsThreads / 32), &params);
  return sets;
}

}  // namespace foveate::cuda
