#include "src/ops/index_faults.h"

#include <algorithm>
#include <vector>

#include "foveate/error.h"

namespace foveate {
namespace {

i64 size_at(const Function& function, const Access& access) {
  return function.tensors[access.tensor].sizes[access.axis];
}

[[noreturn]] void report(const Function& function, Role role, const Access& access,
                         const std::string& detail) {
  throw IndexError(concat(name_of(role), " reads a tensor of shape ",
                          shape_of(function.tensors[access.tensor]), " out of range on axis ",
                          access.axis, detail));
}

Dependence dependence_of(const BoundFunction& bound, const Access& access) {
  return bound.analysis->typed.graph[access.node].dependence;
}

std::vector<Range> ranges_at(FunctionInUse used, const Box& box) {
  return bound_nodes(used.bound.analysis->typed.graph, box, used.function, 1);
}

// The mask that holds where this index is out of range.
Function fault_of(Function function, const Access& access) {
  const i64 size = size_at(function, access);
  const int index = function.add(Op::kCast, access.instruction, static_cast<i64>(DType::kInt64));
  const int below = function.add(Op::kLess, index, function.add_integer(-size));
  function.result =
      function.add(Op::kOr, below, function.add(Op::kLessEqual, function.add_integer(size), index));
  return function;
}

}  // namespace

void refuse_proven_faults(FunctionInUse used, Role role, MaskShape shape,
                          const FunctionInUse* where) {
  std::vector<Access> provable;
  for (const Access& access : used.bound.unsure) {
    if (size_at(used.function, access) == 0) report(used.function, role, access, "");
    if ((dependence_of(used.bound, access) & (kOnMemory | kOnScore)) == 0) {
      provable.push_back(access);
    }
  }
  // Most indices are monotonic in each position, and so have their extremes at the corners.
  for (int corner = 0; corner < 16 && !provable.empty(); ++corner) {
    const auto end = [&](int axis, i64 size) {
      const i64 at = (corner >> axis & 1) == 0 ? 0 : size - 1;
      return Range{at, at};
    };
    const Box box{end(0, shape.batches), end(1, shape.heads), end(2, shape.queries),
                  end(3, shape.keys)};
    if (where != nullptr && ranges_at(*where, box)[where->bound.analysis->result].low == 0) {
      continue;
    }
    const std::vector<Range> ranges = ranges_at(used, box);
    for (const Access& access : provable) {
      const Range index = ranges[access.node];
      const i64 size = size_at(used.function, access);
      if (index.low < size && index.high >= -size) continue;
      report(used.function, role, access,
             concat(": index ", index.low, " at b=", box.batch.low, ", h=", box.head.low,
                    ", q=", box.query.low, ", kv=", box.key.low));
    }
  }
}

void search_for_faults(Backend& backend, FunctionInUse used, Role role, MaskShape shape,
                       const FunctionInUse* where) {
  constexpr int kTile = 128;
  for (const Access& access : used.bound.unsure) {
    if ((dependence_of(used.bound, access) & kOnScore) != 0) continue;
    Function fault = fault_of(used.function, access);
    if (where != nullptr) fault = conjunction(fault, where->function);
    const BoundFunction bound = bind(fault, Role::kMask, shape);
    const std::vector<TileWord> words =
        backend.classify(bound, shared_tiling(bound, shape, {kTile, 0}, kTile));
    if (std::ranges::any_of(words, [](TileWord word) { return word.kept != 0; })) {
      report(used.function, role, access,
             role == Role::kScore ? ", at a pair that the mask keeps" : "");
    }
  }
}

void search_for_score_faults(Backend& backend, const Context& context, const Function& score,
                             const Attention& call, float scale) {
  for (const Access& access : call.score.unsure) {
    if ((dependence_of(call.score, access) & kOnScore) == 0) continue;
    // With the fault itself as the score, a row's largest score is 1 if it has one.
    Attention probe = call;
    probe.score = bind(fault_of(score, access), Role::kScore, call.shape, scale);
    std::vector<float> largest(call.rows());
    probe.results.max_scores =
        static_cast<float*>(context.allocate(largest.size() * sizeof(float)));
    backend.prepare(probe);
    backend.attend(probe);
    backend.read(largest.data(), probe.results.max_scores, largest.size() * sizeof(float));
    if (std::ranges::max(largest) > 0) {
      report(score, Role::kScore, access, ", with an index made from the score");
    }
  }
}

}  // namespace foveate
