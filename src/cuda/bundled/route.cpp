#include "src/cuda/bundled/route.h"

#include "src/cuda/bundled/passes.h"

namespace foveate::cuda::bundled {
namespace {

class Route final : public SelectedRoute {
  bool takes(const Target& target, const Selected& selected,
             const SelectedBackward* /*backward*/) const override {
    // A few queries, as in decoding, would leave a tile mostly empty.
    return selected.queries() >= kTileRows / kFewestBundleRows &&
           Call::is_possible(target, selected);
  }

  void attend(const Queue& queue, const Selected& selected, const BlockSets& sets) const override {
    const Call call(queue.target, selected, sets);
    ForwardPass(queue, call).run();
  }

  void differentiate(const Queue& queue, const Selected& selected, const BlockSets& sets,
                     const SelectedBackward& backward) const override {
    const Call call(queue.target, selected, sets);
    BackwardPass(queue, call).run(backward);
  }

  Explanation describe(const Queue& queue, const Selected& selected,
                       const SelectedBackward* backward) const override {
    const Call call(queue.target, selected, selected.sets());
    return backward == nullptr ? ForwardPass(queue, call).describe()
                               : BackwardPass(queue, call).describe();
  }
};
constexpr Route kRoute;

}  // namespace

const SelectedRoute& route() { return kRoute; }

}  // namespace foveate::cuda::bundled
