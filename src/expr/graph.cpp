#include "src/expr/graph.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace foveate {
namespace {

template <class Operation, class... Types>
struct OnWords {
  static Word evaluate(const int* operands, const Range* points) {
    return [&]<std::size_t... kAt>(std::index_sequence<kAt...>) {
      return to_word(op::apply(Operation{}, from_word<Types>(points[operands[kAt]].low)...));
    }(std::index_sequence_for<Types...>{});
  }
  static Range bound(const int* operands, const Range* ranges) {
    return [&]<std::size_t... kAt>(std::index_sequence<kAt...>) {
      return to_range(op::bound(Operation{}, from_range<Types>(ranges[operands[kAt]])...));
    }(std::index_sequence_for<Types...>{});
  }
};

void resolve_functions(Node& node, DType operand) {
  using Functions = std::pair<decltype(node.evaluate), decltype(node.bound)>;
  std::tie(node.evaluate, node.bound) =
      with_operation<Functions>(node.op, node.dtype, operand,
                                []<class Operation, class... Types>(Operation, Operands<Types...>) {
                                  return Functions{OnWords<Operation, Types...>::evaluate,
                                                   OnWords<Operation, Types...>::bound};
                                });
  if (node.evaluate == nullptr) {
    throw std::logic_error(concat(info_of(node.op).name, " has no form for ", name_of(operand)));
  }
}

Dependence own_dependence(Op op) {
  switch (op) {
    case Op::kBatch: return kOnBatch;
    case Op::kHead: return kOnHead;
    case Op::kQuery: return kOnQuery;
    case Op::kKey: return kOnKey;
    case Op::kScore: return kOnScore;
    case Op::kLoad: return kOnMemory;
    default: return 0;
  }
}

}  // namespace

Range storable_range(DType dtype) {
  return with_stored_type(dtype, []<class Stored>() { return to_range(storable<Stored>()); });
}

int Graph::add(Node node) {
  node.dependence = own_dependence(node.op);
  for (const int operand : node.operands) node.dependence |= nodes_[operand].dependence;
  if (!node.operands.empty() && node.op != Op::kLoad) {
    resolve_functions(node, nodes_[node.operands.back()].type());
    if (const int simpler = simplify(node); simpler != kNoSimpler) return simpler;
  }
  const auto [found, added] = known_.try_emplace(
      {node.op, node.dtype, node.operands, node.value, node.approximate}, size());
  if (added) nodes_.push_back(std::move(node));
  return found->second;
}

int Graph::operation(Op op, std::vector<int> operands, bool approximate) {
  const bool compares = info_of(op).family == Family::kComparison;
  const DType type = compares ? DType::kBool : nodes_[operands.back()].type();
  return add({op, type, std::move(operands), 0, approximate});
}

int Graph::constant(i64 value, DType type) {
  return cast(add({Op::kConstant, DType::kInt64, {}, value}), type);
}

int Graph::cast(int operand, DType dtype) { return add({Op::kCast, dtype, {operand}}); }

int Graph::simplify(const Node& node) {
  const auto is_constant = [&](int index) { return nodes_[index].op == Op::kConstant; };
  const std::vector<int>& operands = node.operands;
  if (std::ranges::all_of(operands, is_constant)) {
    constexpr int kInOrder[] = {0, 1, 2};
    Range points[3] = {};
    for (std::size_t i = 0; i < operands.size(); ++i) points[i].low = nodes_[operands[i]].value;
    return add({Op::kConstant, node.type(), {}, node.evaluate(kInOrder, points)});
  }
  if (node.op == Op::kCast) {
    const Node& from = nodes_[operands[0]];
    if (from.dtype == node.dtype || from.type() == node.dtype) return operands[0];
    // Widening an integer changes no value, so the next cast may skip it.
    const bool widened = from.op == Op::kCast && from.dtype == DType::kInt64 &&
                         !is_real(nodes_[from.operands[0]].type());
    return widened ? cast(from.operands[0], node.dtype) : kNoSimpler;
  }
  if (node.op == Op::kSelect) {
    if (is_constant(operands[0])) return operands[nodes_[operands[0]].value != 0 ? 1 : 2];
    return operands[1] == operands[2] ? operands[1] : kNoSimpler;
  }
  // With floats, x + 0 and x * 0 are not that simple.
  if (operands.size() != 2 || is_real(nodes_[operands[0]].type())) return kNoSimpler;
  const bool commutes = node.op == Op::kAdd || node.op == Op::kMultiply ||
                        info_of(node.op).family == Family::kBitwise;
  if (is_constant(operands[1])) return simplify_with_constant(node, operands[1], operands[0]);
  if (is_constant(operands[0]) && commutes) {
    return simplify_with_constant(node, operands[0], operands[1]);
  }
  return kNoSimpler;
}

int Graph::simplify_with_constant(const Node& node, int constant, int other) const {
  const Word value = nodes_[constant].value;
  const Word all_bits = node.dtype == DType::kBool ? 1 : -1;
  switch (node.op) {
    case Op::kAnd: return value == 0 ? constant : (value == all_bits ? other : kNoSimpler);
    case Op::kOr: return value == 0 ? other : (value == all_bits ? constant : kNoSimpler);
    case Op::kMultiply: return value == 0 ? constant : (value == 1 ? other : kNoSimpler);
    case Op::kFloorDivide: return value == 1 ? other : kNoSimpler;
    case Op::kAdd:
    case Op::kSubtract:
    case Op::kXor:
    case Op::kShiftLeft:
    case Op::kShiftRight: return value == 0 ? other : kNoSimpler;
    default: return kNoSimpler;
  }
}

}  // namespace foveate
