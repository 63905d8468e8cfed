#include "foveate/expression.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "foveate/error.h"
#include "src/common/dtype.h"
#include "src/expr/operations.h"

namespace foveate {

struct Expr::Node {
  Op op;
  std::vector<Expr> operands{};
  DType dtype = DType::kInt64;  // Of a tensor or a subscript, that of the entries.
  Number number{};
  std::shared_ptr<const TensorView> tensor{};
  int axes_left = 0;
  int depth = 0;
};

// Lays the nodes out as instructions, each once.
class Recorder {
 public:
  static Expr input(Op op) {
    return Expr(Expr::Node{.op = op, .dtype = op == Op::kScore ? DType::kFloat32 : DType::kInt64});
  }

  // Asks about one operation on stand-ins, so the cost does not grow with the expression.
  static DType dtype_of(Op op, const std::vector<Expr>& operands) {
    Function function;
    function.numbers.resize(1);
    for (const Expr& operand : operands) {
      const Expr::Node& node = *value(operand).node_;
      const bool is_number = node.op == Op::kNumber || node.op == Op::kConstant;
      function.add(is_number ? Op::kNumber : Op::kTensor, 0, static_cast<i64>(node.dtype));
    }
    function.result = function.add(op, 0, 1, 2);
    return result_dtype(function);
  }

  static Function record(const Expr& result) {
    Recorder recorder;
    recorder.function_.result = recorder.add(value(result));
    return std::move(recorder.function_);
  }

  static Expr value(const Expr& expr) {
    if (const int axes = expr.node_->axes_left; axes > 0) {
      throw ValueError(concat("a tensor is used as a value, but needs ", axes, " more subscripts"));
    }
    return expr;
  }

 private:
  int add(const Expr& expr) {
    const Expr::Node& node = *expr.node_;
    if (const auto known = added_.find(&node); known != added_.end()) return known->second;
    i64 fields[3] = {};
    for (int at = 0; const Expr& operand : node.operands) fields[at++] = add(operand);
    if (node.op == Op::kCast) fields[1] = static_cast<i64>(node.dtype);
    return added_[&node] = instruction(node, fields);
  }

  int instruction(const Expr::Node& node, const i64 (&fields)[3]) {
    if (node.op == Op::kConstant) return function_.add_constant(std::get<i64>(node.number));
    if (node.op == Op::kNumber) {
      function_.numbers.push_back(node.number);
      return function_.add(Op::kNumber, std::ssize(function_.numbers) - 1,
                           static_cast<i64>(node.dtype));
    }
    if (node.op != Op::kTensor) return function_.add(node.op, fields[0], fields[1], fields[2]);
    // One slot for each tensor, or a gradient would miss some of its reads.
    const auto slot =
        std::ranges::find(function_.tensors, *node.tensor) - function_.tensors.begin();
    if (slot == std::ssize(function_.tensors)) {
      tensors_.push_back(function_.add_tensor(*node.tensor));
    }
    return tensors_[slot];
  }

  Function function_;
  std::unordered_map<const Expr::Node*, int> added_;
  std::vector<int> tensors_;
};

namespace {

bool is_division(Op op) {
  return op == Op::kFloorDivide || op == Op::kTruncDivide || op == Op::kModulo ||
         op == Op::kTruncModulo;
}

// By a constant these take a few instructions, by a variable dozens.
bool prefers_constant(Op op) {
  return is_division(op) || op == Op::kShiftLeft || op == Op::kShiftRight || op == Op::kPower;
}

}  // namespace

Expr::Expr(Node node) {
  for (const Expr& operand : node.operands) {
    node.depth = std::max(node.depth, operand.node_->depth + 1);
  }
  // Recording and destruction recurse this deep.
  if (node.depth > kMaxOperations) {
    throw ValueError(concat("a function must have at most ", kMaxOperations, " operations"));
  }
  node_ = std::make_shared<const Node>(std::move(node));
}

Expr::Expr(Number number, DType dtype)
    : Expr(Node{.op = Op::kNumber, .dtype = dtype, .number = number}) {}

Expr::Expr(const TensorView& tensor)
    : Expr(Node{.op = Op::kTensor,
                .dtype = tensor.dtype,
                .tensor = std::make_shared<const TensorView>(tensor),
                .axes_left = tensor.rank}) {}

Expr::Expr(Op op, std::vector<Expr> operands) {
  if (op < Op::kSelect || op >= Op::kScale || std::ssize(operands) != info_of(op).arity) {
    throw ValueError(
        "an expression must be of an operation, and of as many operands as that takes");
  }
  const DType result = Recorder::dtype_of(op, operands);
  const Node& last = *operands.back().node_;
  if (prefers_constant(op) && last.op == Op::kNumber && last.dtype == DType::kInt64) {
    if (is_division(op) && last.number == Number(i64{0}) && !is_real(operands[0].dtype())) {
      throw ValueError("a function divides an integer by zero");
    }
    operands.back() = Expr(Node{.op = Op::kConstant, .number = last.number});
  }
  *this = Expr(Node{op, std::move(operands), result});
}

Expr Expr::operator[](const Expr& index) const {
  if (node_->axes_left <= 0) throw IndexError("a value has more subscripts than axes");
  return Expr(Node{.op = Op::kSubscript,
                   .operands = {*this, Recorder::value(index)},
                   .dtype = node_->dtype,
                   .axes_left = node_->axes_left - 1});
}

Expr Expr::to(DType dtype) const {
  return Expr(Node{.op = Op::kCast, .operands = {Recorder::value(*this)}, .dtype = dtype});
}

DType Expr::dtype() const { return Recorder::dtype_of(Op::kDetach, {*this}); }

Expr operator/(const Expr& a, const Expr& b) {
  if (!is_real(a.dtype()) && !is_real(b.dtype())) {
    throw TypeError("both sides of / are integers: write floor_divide(a, b) or divide(a, b)");
  }
  return divide(a, b);
}

Expr clamp(const Expr& a, const Expr& low, const Expr& high) {
  if (!is_real(a.dtype())) return minimum(maximum(a, low), high);
  const Expr raised = where(a >= low, a, maximum(a, low));  // At a tie, `maximum` passes half.
  return where(raised <= high, raised, minimum(raised, high));
}

Function record_mask(const MaskExpression& mask) {
  const auto input = Recorder::input;
  return Recorder::record(
      mask(input(Op::kBatch), input(Op::kHead), input(Op::kQuery), input(Op::kKey)));
}

Function record_score(const ScoreExpression& score, const std::vector<TensorView>& trainable) {
  Function function = record_mask(std::bind_front(score, Recorder::input(Op::kScore)));
  for (const TensorView& tensor : trainable) {
    const auto slot = std::ranges::find(function.tensors, tensor) - function.tensors.begin();
    if (slot == std::ssize(function.tensors) || std::ranges::count(function.trainable, slot) > 0) {
      throw ValueError("trainable must list tensors that the function reads, each once");
    }
    if (!is_real(tensor.dtype)) {
      throw TypeError(concat("a trainable tensor is ", name_of(tensor.dtype), " but must be real"));
    }
    function.trainable.push_back(static_cast<int>(slot));
  }
  return function;
}

}  // namespace foveate
