// Selected attention on a GPU: a first kernel makes the sets, and a route does the rest.
#pragma once

#include "src/cuda/queue.h"
#include "src/plan/sparse_backend.h"

namespace foveate::cuda {

// One way to run a call. Each pass has its own choice, so `backward` may be null.
class SelectedRoute {
 public:
  // The call has at least one row, one key and one entry in each list.
  virtual bool takes(const Target& target, const Selected& call,
                     const SelectedBackward* backward) const = 0;

  // The sets are made, in stream order.
  virtual void attend(const Queue& queue, const Selected& call, const BlockSets& sets) const = 0;
  virtual void differentiate(const Queue& queue, const Selected& call, const BlockSets& sets,
                             const SelectedBackward& backward) const = 0;

  // Compiles the pass's kernels. The queue may have no device, and the results have no memory.
  virtual Explanation describe(const Queue& queue, const Selected& call,
                               const SelectedBackward* backward) const = 0;
  // Gives the tuner its jobs, if the route has any.
  virtual void survey(const Queue& /*queue*/, const Selected& /*call*/,
                      const SelectedBackward* /*backward*/) const {}

 protected:
  ~SelectedRoute() = default;
};

// The first that takes the pass.
const SelectedRoute& route_for(const Target& target, const Selected& call,
                               const SelectedBackward* backward);

// They last as long as the queue.
BlockSets make_sets(const Queue& queue, const Selected& call);

}  // namespace foveate::cuda
