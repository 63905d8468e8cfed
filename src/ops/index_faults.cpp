#include "src/ops/index_faults.h"

#include <algorithm>
#include <span>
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

std::vector<Access> unsure_accesses(const BoundFunction& bound, bool on_score) {
  std::vector<Access> found = bound.unsure;
  std::erase_if(found, [&](const Access& access) {
    return ((dependence_of(bound, access) & kOnScore) != 0) != on_score;
  });
  return found;
}

// The mask that holds where any of these indices is out of range.
Function fault_of(Function function, std::span<const Access> accesses) {
  for (const Access& access : accesses) {
    const i64 size = size_at(function, access);
    const int index = function.add(Op::kCast, access.instruction, static_cast<i64>(DType::kInt64));
    const int below = function.add(Op::kLess, index, function.add_integer(-size));
    const int outside = function.add(
        Op::kOr, below, function.add(Op::kLessEqual, function.add_integer(size), index));
    function.result =
        &access == accesses.data() ? outside : function.add(Op::kOr, function.result, outside);
  }
  return function;
}

// Room for a statistic of each row, in the layout of a varlen call too.
i64 count_statistics(const Attention& call) {
  if (!call.varlen) return call.rows();
  const auto last = [&](int axis) { return static_cast<int>(call.query.sizes[axis] - 1); };
  return std::max(call.rows(), call.varlen->lse_index(last(0), last(1), last(2)) + 1);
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

void search_for_faults(Backend& backend, Faults& faults, FunctionInUse used, Role role,
                       MaskShape shape, const FunctionInUse* where) {
  const std::vector<Access> accesses = unsure_accesses(used.bound, false);
  const auto with_mask_of = [&](std::span<const Access> some, auto use) {
    constexpr int kTile = 128;
    Function fault = fault_of(used.function, some);
    if (where != nullptr) fault = conjunction(fault, where->function);
    const BoundFunction bound = bind(fault, Role::kMask, shape);
    use(bound, shared_tiling(bound, shape, {kTile, 0}, kTile));
  };
  if (accesses.empty()) return;
  if (!faults.raises_at_once()) {
    return with_mask_of(accesses, [&](const BoundFunction& mask, const Tiling& tiling) {
      backend.flag_any_kept(mask, tiling, faults.alarm(),
                            role == Role::kMask ? Fault::kMaskIndex : Fault::kScoreIndex);
    });
  }
  for (const Access& access : accesses) {  // One by one, to name the tensor.
    with_mask_of({&access, 1}, [&](const BoundFunction& mask, const Tiling& tiling) {
      if (std::ranges::any_of(backend.classify(mask, tiling), &TileWord::kept)) {
        report(used.function, role, access,
               role == Role::kScore ? ", at a pair that the mask keeps" : "");
      }
    });
  }
}

void search_for_score_faults(Backend& backend, Faults& faults, const Context& context,
                             const Function& score, const Attention& call, float scale) {
  const std::vector<Access> accesses = unsure_accesses(call.score, true);
  if (accesses.empty()) return;
  // With the fault itself as the score, a row's largest score is 1 if it has one.
  Attention probe = call;
  probe.score = bind(fault_of(score, accesses), Role::kScore, call.shape, scale);
  const i64 rows = count_statistics(call);
  void* largest = context.allocate(rows * sizeof(float));
  backend.zero(largest, rows * sizeof(float));
  probe.results.max_scores = static_cast<float*>(largest);
  probe.worth_tuning = false;
  probe.start_beside = nullptr;
  backend.prepare(probe)->run();
  backend.flag_any_positive(
      {static_cast<const int*>(largest), rows, faults.alarm(), Fault::kScoreIndex, 0});
  faults.raise();
}

}  // namespace foveate
