// Makes the 8-bit copies of a call's tensors, just before the forward loop.
#pragma once

#include "src/cuda/queue.h"

namespace foveate::cuda {

NarrowingShape narrowing_for(const ForwardProblem& problem, const ForwardShape& loop);

// The tensors have two bytes to an element. All streams of keys are one head.
struct NarrowedCall {
  Narrowed narrowed;
  TensorView query, key;
};

// `params` has the call's rows, pages and segments.
NarrowedCall narrow(const Queue& queue, const NarrowingModule& module, const Attention& call,
                    const ForwardParams& params);

}  // namespace foveate::cuda
