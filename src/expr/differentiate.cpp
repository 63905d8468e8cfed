#include "src/expr/differentiate.h"

#include <algorithm>
#include <numbers>
#include <optional>

#include "src/expr/relax.h"

namespace foveate {
namespace {

// A real node, with operators that build more.
struct Term {
  Graph* graph;
  int node;

  DType type() const { return (*graph)[node].type(); }
  Term number(double value) const {
    return {graph,
            graph->cast(graph->add({Op::kConstant, DType::kFloat64, {}, to_word(value)}), type())};
  }
  Term apply(Op op) const { return {graph, relaxed_operation(*graph, op, {node})}; }
  Term apply(Op op, Term other) const {
    return {graph, relaxed_operation(*graph, op, {node, other.node})};
  }
  int test(Op op, Term other) const { return graph->operation(op, {node, other.node}); }
  Term where(int condition, Term otherwise) const {
    return {graph, graph->operation(Op::kSelect, {condition, node, otherwise.node})};
  }

  Term operator-() const { return apply(Op::kNegate); }
  Term operator+(Term other) const { return apply(Op::kAdd, other); }
  Term operator-(Term other) const { return apply(Op::kSubtract, other); }
  Term operator/(Term other) const { return apply(Op::kDivide, other); }
  Term operator*(double value) const { return *this * number(value); }
  Term operator*(Term other) const {
    return node == number(1).node ? other : apply(Op::kMultiply, other);
  }
};

// For y = op(a), with g the derivative by y.
std::optional<Term> through_unary(Op op, Term g, Term a, Term y) {
  using std::numbers::inv_sqrtpi, std::numbers::ln10, std::numbers::ln2;
  const Term zero = y.number(0), one = y.number(1);
  switch (op) {
    case Op::kNegate: return -g;
    case Op::kAbs:
      return g.where(zero.test(Op::kLess, a), (-g).where(a.test(Op::kLess, zero), zero));
    case Op::kExp: return g * y;
    case Op::kExp2: return g * y * ln2;
    case Op::kExpm1: return g * (y + one);
    case Op::kLog: return g / a;
    case Op::kLog2: return g / (a * ln2);
    case Op::kLog10: return g / (a * ln10);
    case Op::kLog1p: return g / (a + one);
    case Op::kSqrt: return g / (y * 2);
    case Op::kSin: return g * a.apply(Op::kCos);
    case Op::kCos: return -g * a.apply(Op::kSin);
    case Op::kTan: return g * (one + y * y);
    case Op::kAsin: return g / (one - a * a).apply(Op::kSqrt);
    case Op::kAcos: return -g / (one - a * a).apply(Op::kSqrt);
    case Op::kAtan: return g / (one + a * a);
    case Op::kSinh: return g * a.apply(Op::kCosh);
    case Op::kCosh: return g * a.apply(Op::kSinh);
    case Op::kTanh: return g * (one - y * y);
    case Op::kAsinh: return g / (a * a + one).apply(Op::kSqrt);
    case Op::kAcosh: return g / (a * a - one).apply(Op::kSqrt);
    case Op::kAtanh: return g / (one - a * a);
    case Op::kSigmoid: return g * (y * (one - y));
    case Op::kErf: return g * (-(a * a)).apply(Op::kExp) * (2 * inv_sqrtpi);
    case Op::kErfc: return g * (-(a * a)).apply(Op::kExp) * (-2 * inv_sqrtpi);
    default: return std::nullopt;
  }
}

// For y = op(a, b): by a if `first`, else by b.
std::optional<Term> through_binary(Op op, bool first, Term g, Term a, Term b, Term y) {
  const Term zero = y.number(0);
  switch (op) {
    case Op::kAdd: return g;
    case Op::kSubtract: return first ? g : -g;
    case Op::kMultiply: return g * (first ? b : a);
    case Op::kDivide: return first ? g / b : -g * (y / b);
    case Op::kModulo: return first ? g : -g * a.apply(Op::kFloorDivide, b);
    case Op::kTruncModulo: return first ? g : -g * a.apply(Op::kTruncDivide, b);
    case Op::kAtan2: {
      const Term squared = a * a + b * b;
      return zero.where(squared.test(Op::kEqual, zero), g * (first ? b : -a) / squared);
    }
    case Op::kPower:
      if (first) {
        return zero.where(b.test(Op::kEqual, zero), g * b * a.apply(Op::kPower, b - y.number(1)));
      }
      return zero.where(a.test(Op::kEqual, zero), g * y * a.apply(Op::kLog));
    case Op::kMinimum:
    case Op::kMaximum: {
      const int loses = (op == Op::kMaximum) == first ? a.test(Op::kLess, b) : b.test(Op::kLess, a);
      return zero.where(loses, (g * 0.5).where(a.test(Op::kEqual, b), g));
    }
    default: return std::nullopt;
  }
}

std::optional<Term> through(Graph& graph, int index, std::size_t operand, Term g) {
  const Node node = graph[index];  // A copy: the graph grows.
  const auto term = [&](std::size_t at) { return Term{&graph, node.operands[at]}; };
  if (node.op == Op::kCast) return Term{&graph, graph.cast(g.node, term(0).type())};
  if (node.op == Op::kSelect) {
    const Term zero = g.number(0);
    return operand == 1 ? g.where(node.operands[0], zero) : zero.where(node.operands[0], g);
  }
  if (node.operands.size() == 1) return through_unary(node.op, g, term(0), {&graph, index});
  return through_binary(node.op, operand == 0, g, term(0), term(1), {&graph, index});
}

int size_of_axis(Graph& graph, int slot, int axis) {
  return graph.add({Op::kSize, DType::kInt64, {}, slot * kMaxRank + axis});
}

int offset_of(Graph& graph, const Node& load, std::span<const Trainable> trainable) {
  int start = graph.constant(0, DType::kInt64), offset = start;
  for (const Trainable& tensor : trainable) {
    int size = graph.constant(1, DType::kInt64);
    for (int axis = 0; axis < tensor.rank; ++axis) {
      const int length = size_of_axis(graph, tensor.slot, axis);
      size = graph.operation(Op::kMultiply, {size, length});
      if (tensor.slot != load.value) continue;
      offset = graph.operation(
          Op::kAdd, {graph.operation(Op::kMultiply, {offset, length}), load.operands[axis]});
    }
    if (tensor.slot == load.value) break;
    start = graph.operation(Op::kAdd, {start, size});
  }
  return graph.operation(Op::kAdd, {start, offset});
}

}  // namespace

Derivatives differentiate(Graph& graph, int score, std::span<const Trainable> trainable) {
  const std::vector<int> nodes = graph.needed_by({&score, 1});
  std::vector<bool> active(graph.size());
  for (const int index : nodes) {
    const Node& node = graph[index];
    if (!is_real(node.dtype)) continue;
    active[index] = node.op == Op::kLoad
                        ? std::ranges::count(trainable, node.value, &Trainable::slot) > 0
                        : node.op == Op::kScore || std::ranges::any_of(node.operands, [&](int at) {
                            return active[at];
                          });
  }

  std::vector<std::optional<Term>> adjoints(graph.size());
  if (active[score]) adjoints[score] = Term{&graph, graph.constant(1, DType::kFloat32)};
  std::vector<int> results{graph.constant(0, DType::kFloat32)}, reads;
  for (auto at = nodes.rbegin(); at != nodes.rend(); ++at) {
    const std::optional<Term> adjoint = adjoints[*at];
    if (!adjoint) continue;
    const Node node = graph[*at];
    if (node.op == Op::kScore) results[0] = adjoint->node;
    if (node.op == Op::kLoad) {
      results.push_back(graph.cast(adjoint->node, DType::kFloat32));
      results.push_back(offset_of(graph, node, trainable));
      reads.push_back(*at);
    }
    for (std::size_t i = 0; i < node.operands.size(); ++i) {
      if (!active[node.operands[i]]) continue;
      std::optional<Term>& sum = adjoints[node.operands[i]];
      if (const auto share = through(graph, *at, i, *adjoint)) sum = sum ? *sum + *share : *share;
    }
  }
  return {results, reads};
}

}  // namespace foveate
