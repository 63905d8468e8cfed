#include "src/cpu/routine.h"

#include <algorithm>

namespace foveate::cpu {
namespace {

bool is_computed(const Node& node) { return !node.operands.empty() || node.op == Op::kLoad; }

template <class Stored, class Index>
void gather(void* to, const Word* tensor, const void* const* positions, int rank, int count) {
  constexpr int kChunk = 64;
  const auto* data = reinterpret_cast<const Stored*>(tensor[0]);
  for (int first = 0; first < count; first += kChunk) {
    const int size = std::min(kChunk, count - first);
    Index offsets[kChunk] = {};
    for (int axis = 0; axis < rank; ++axis) {
      const Index* along = static_cast<const Index*>(positions[axis]) + first;
      const auto stride = static_cast<Index>(tensor[1 + axis]);
      for (int i = 0; i < size; ++i) offsets[i] += along[i] * stride;
    }
    auto* results = static_cast<Lane<Held<Stored>>*>(to) + first;
    for (int i = 0; i < size; ++i) results[i] = load_element(data + offsets[i]);
  }
}

}  // namespace

Routine::Routine(const VectorKernels& kernels, const BoundFunction& function,
                 std::span<const int> nodes, std::span<const int> outputs, int capacity)
    : capacity_(capacity),
      slots_(function.program->graph.size(), -1),
      memory_(static_cast<std::size_t>(assign_slots(function.program->graph, nodes, outputs)) *
              capacity) {
  for (const int index : nodes) add(kernels, function, index);
}

int Routine::assign_slots(const Graph& graph, std::span<const int> nodes,
                          std::span<const int> outputs) {
  constexpr int kForGood = -1;
  std::vector<int> last_user(graph.size(), kForGood);
  std::vector<bool> computed(graph.size());
  for (const int index : nodes) {
    computed[index] = is_computed(graph[index]);
    for (const int operand : graph[index].operands) {
      if (computed[operand]) last_user[operand] = index;
    }
  }
  for (const int index : outputs) last_user[index] = kForGood;

  int count = 0;
  std::vector<int> spare;
  const auto give_slot = [&](int index) {
    if (slots_[index] >= 0) return;
    // What is filled before the run must not share with what the run writes.
    if (!computed[index] || spare.empty()) {
      slots_[index] = count++;
    } else {
      slots_[index] = spare.back();
      spare.pop_back();
    }
  };
  for (const int index : nodes) {
    std::ranges::for_each(graph[index].operands, give_slot);
    give_slot(index);
    for (const int operand : graph[index].operands) {
      if (last_user[operand] != index) continue;
      spare.push_back(slots_[operand]);
      last_user[operand] = kForGood;
    }
  }
  std::ranges::for_each(outputs, give_slot);
  return count;
}

void Routine::add(const VectorKernels& kernels, const BoundFunction& function, int index) {
  const Program& program = *function.program;
  const Node& node = program.graph[index];
  if (node.op == Op::kConstant || node.op == Op::kParameter) {
    const Word word = node.op == Op::kConstant ? node.value : function.words[node.value];
    with_stored_type(node.dtype, [&]<class Stored>() {
      std::fill_n(values<Lane<Held<Stored>>>(index), capacity_, from_word<Held<Stored>>(word));
    });
    return;
  }
  if (!is_computed(node)) {
    inputs_[static_cast<int>(node.op)] = index;
    return;
  }
  Step step{nullptr, nullptr, nullptr, slots_[index], static_cast<int>(node.operands.size()), {}};
  std::ranges::transform(node.operands, step.operands.begin(),
                         [&](int operand) { return slots_[operand]; });
  if (node.op == Op::kLoad) {
    step.tensor = &function.words[program.tensor_words[node.value]];
    step.gather = with_stored_type(node.dtype, [&]<class Stored>() -> Gather {
      return program.offset_type == DType::kInt64 ? gather<Stored, i64> : gather<Stored, int>;
    });
  } else {
    step.apply = kernels.elementwise(node.op, node.dtype,
                                     program.graph[node.operands.back()].type(), node.approximate);
  }
  steps_.push_back(step);
}

void Routine::run(int count) const {
  for (const Step& step : steps_) {
    const void* operands[kMaxRank];
    for (int i = 0; i < step.arity; ++i) operands[i] = buffer(step.operands[i]);
    if (step.apply != nullptr) {
      step.apply(buffer(step.slot), operands, count);
    } else {
      step.gather(buffer(step.slot), step.tensor, operands, step.arity, count);
    }
  }
}

}  // namespace foveate::cpu
