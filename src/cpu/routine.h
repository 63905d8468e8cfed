// The interpreter. Each node runs over a strip of values, so dispatch costs once per node.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "src/cpu/buffer.h"
#include "src/expr/bind.h"

namespace foveate::cpu {

class Routine {
 public:
  // Computes `nodes`, in order, on up to `capacity` values. The caller fills the leaves that vary,
  // and operands that are not among `nodes`. Those and `outputs` keep their buffers.
  Routine(const VectorKernels& kernels, const BoundFunction& function, std::span<const int> nodes,
          std::span<const int> outputs, int capacity);

  template <class T = void>
  T* values(int node) const {
    return static_cast<T*>(buffer(slots_[node]));
  }
  // The buffer of b, h, q, kv or the score. Null if no node needs it.
  template <class T>
  T* input(Op leaf) const {
    const int node = inputs_[static_cast<int>(leaf)];
    return node < 0 ? nullptr : values<T>(node);
  }

  void run(int count) const;

 private:
  using Gather = void (*)(void* to, const Word* tensor, const void* const* positions, int rank,
                          int count);

  struct Step {
    Elementwise apply;
    Gather gather;
    const Word* tensor;
    int slot, arity;
    std::array<int, kMaxRank> operands;
  };

  // Returns how many buffers are needed.
  int assign_slots(const Graph& graph, std::span<const int> nodes, std::span<const int> outputs);
  void add(const VectorKernels& kernels, const BoundFunction& function, int index);
  void* buffer(int slot) const {
    return memory_.data() + static_cast<std::size_t>(slot) * capacity_;
  }

  int capacity_;
  std::vector<int> slots_;
  std::array<int, static_cast<int>(Op::kScore) + 1> inputs_{-1, -1, -1, -1, -1};
  Buffer<Word> memory_;
  std::vector<Step> steps_;
};

}  // namespace foveate::cpu
