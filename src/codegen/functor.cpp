#include "src/codegen/functor.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "src/expr/diagonal.h"
#include "src/expr/matches.h"

namespace foveate {
namespace {

// Roughly, in instructions.
int cost_of(const Graph& graph, const Node& node) {
  if (node.op == Op::kLoad) return 3;
  if (node.operands.empty()) return 0;
  const DType operand = graph[node.operands.back()].type();
  const int width = size_of(operand) == 8 ? 2 : 1;
  switch (node.op) {
    case Op::kFloorDivide:
    case Op::kTruncDivide:
    case Op::kModulo:
    case Op::kTruncModulo:
      return (graph[node.operands[1]].op == Op::kConstant && !is_real(operand) ? 4 : 50) * width;
    case Op::kPower: return 50 * width;
    case Op::kExp:
    case Op::kExp2:
    case Op::kLog:
    case Op::kLog2:
    case Op::kLog10:
    case Op::kTanh:
    case Op::kSqrt:
    case Op::kSigmoid:
    case Op::kDivide:
    case Op::kSin:
    case Op::kCos: return node.approximate ? 4 : 50 * width;
    case Op::kErf:
    case Op::kErfc:
    case Op::kLog1p:
    case Op::kExpm1: return 25 * width;
    default: return (info_of(node.op).family == Family::kReal ? 50 : 1) * width;
  }
}

// A bit for each read of a trainable tensor that is to be summed along diagonals.
u32 diagonal_reads(const Program& program) {
  constexpr int kMostSummed = 2;  // Each takes registers.
  constexpr std::size_t kFirstOffset = 3, kBits = 32;
  u32 bits = 0;
  for (std::size_t read = 0; read < kBits && std::popcount(bits) < kMostSummed; ++read) {
    const std::size_t offset = kFirstOffset + 2 * read;
    if (offset >= program.results.size()) break;
    const int node = program.results[offset];
    if ((program.graph[node].dependence & (kOnKey | kOnScore)) == kOnKey &&
        follow_diagonals(program.graph, {&node, 1})) {
      bits |= 1U << read;
    }
  }
  return bits;
}

bool has_unit_slope(const Program& program) {
  if (program.results.size() < 2) return false;
  const Node& slope = program.graph[program.results[1]];
  return slope.op == Op::kConstant && slope.value == to_word(1.F);
}

class Emitter {
 public:
  Emitter(const Program& program, bool exact)
      : program_(program), graph_(program.graph), matches_(matches_of(program)), exact_(exact) {}

  std::string functor(std::string_view name, bool bounds) const {
    const Stages& stages = program_.stages;
    const std::size_t reads = std::max<std::size_t>(program_.results.size() / 2, 1) - 1;
    const std::string result = program_.results.size() > 1
                                   ? concat("Derived<", reads, ">")
                                   : cuda_type(graph_[program_.result].type());
    std::string text = concat(
        "struct ", name,
        " {\n  static constexpr bool kUnroll = ", is_short(program_) ? "true" : "false",
        ";\n  static constexpr bool kRelative = ",
        follow_diagonals(graph_, program_.results) ? "true" : "false",
        ";\n  static constexpr bool kUnitSlope = ", has_unit_slope(program_) ? "true" : "false",
        ";\n  static constexpr int kReads = ", reads,
        ";\n  static constexpr u32 kDiagonalReads = ", diagonal_reads(program_), ";\n  Word words[",
        program_.word_count, "];\n", record("Row", stages.row), record("Column", stages.column),
        "\n  FOVEATE_INLINE Row<Plain> row(int b, int h, int q) const {\n", hoisted(stages.row),
        "\n  template <int kTile>\n  FOVEATE_INLINE Column<Plain> column(int b, int h, Key<kTile> "
        "key) const {\n",
        hoisted(stages.column), "\n  FOVEATE_INLINE ", result,
        " element(const Row<Plain>& row, const Column<Plain>& column, float score", given(),
        ") const {\n", element(false));
    if (program_.pair_read) text += pair_read(*program_.pair_read);
    if (bounds) {
      text += concat("\n  FOVEATE_INLINE Interval<", result,
                     "> bound(const Row<Interval>& row, const Column<Interval>& column, "
                     "u32 apart",
                     given(), ") const {\n", element(true),
                     "\n  static constexpr int kMatches = ", matches_.size(), ";\n",
                     labels("Row", &Match::row), labels("Column", &Match::column));
    }
    return text + "};\n";
  }

  std::string range(std::string_view name) const {
    std::string text = concat("FOVEATE_INLINE auto ", name,
                              "(const Word* words, Interval<int> b, Interval<int> h, "
                              "Interval<int> q, Interval<int> kv) {\n");
    for (const int index : graph_.needed_by(program_.results)) {
      text += define(index, expression(graph_[index], true));
    }
    return concat(text, "    return ", variable(program_.result), ";\n}\n");
  }

 private:
  static std::string variable(int index) { return concat("v", index); }

  static std::string variables(const std::vector<int>& indices) {
    std::vector<std::string> names(indices.size());
    std::ranges::transform(indices, names.begin(), variable);
    return join(names, ", ");
  }

  static std::string define(int index, const std::string& expression) {
    return concat("    const auto ", variable(index), " = ", expression, ";\n");
  }

  std::string record(std::string_view name, const Stage& stage) const {
    std::string fields, visits;
    for (const int index : stage.outputs) {
      fields += concat("    Of<", cuda_type(graph_[index].type()), "> ", variable(index), ";\n");
      visits += concat(" visit(", variable(index), ", other.", variable(index), ");");
    }
    return concat("\n  template <template <class> class Of>\n  struct ", name, " {\n", fields,
                  "    FOVEATE_INLINE void zip(const auto& other, auto visit) {", visits,
                  " }\n  };\n");
  }

  std::string hoisted(const Stage& stage) const {
    std::string text;
    for (const int index : stage.nodes) text += define(index, expression(graph_[index], false));
    return concat(text, "    return {", variables(stage.outputs), "};\n  }\n");
  }

  // A caller that has a pair read's entry already passes it in.
  const char* given() const { return program_.pair_read ? ", auto... given" : ""; }

  std::string pair_read(const PairRead& read) const {
    const Node& load = graph_[read.load];
    std::vector<int> parts(load.operands.begin(), load.operands.end() - 2);
    const std::size_t leading = parts.size();
    parts.insert(parts.end(), {read.lines, read.entries});
    std::string text =
        concat("\n  using Entry = ", cuda_type(load.dtype),
               ";\n  static constexpr bool kAlongKeys = ", read.along_keys ? "true" : "false",
               ";\n  static constexpr int kPairWord = ", program_.tensor_words[load.value],
               ", kLeadingAxes = ", leading, ", kPairRead = ", read.derivative,
               ";\n  FOVEATE_INLINE PairSlice slice(int b, int h) const {\n");
    for (const int index : graph_.needed_by(parts)) {
      text += define(index, expression(graph_[index], false));
    }
    text += "    return {";
    for (std::size_t axis = leading; axis < 2; ++axis) text += "0, ";
    return concat(text, variables(parts), "};\n  }\n");
  }

  std::string labels(std::string_view side, int Match::* operand) const {
    std::string text =
        concat("  FOVEATE_INLINE static u64 label(const ", side, "<Plain>& side, int term) {\n");
    for (int term = 0; const Match& match : matches_) {
      text += concat("    if (term == ", term++, ") return label_of(side.",
                     variable(match.*operand), ");\n");
    }
    return text + "    return 0;\n  }\n";
  }

  // What decides a match's bound where its labels are known to lie apart.
  std::string if_apart(int index) const {
    const auto match = std::ranges::find(matches_, index, &Match::node);
    if (match == matches_.end()) return "";
    return concat("(apart >> ", match - matches_.begin(), " & 1) != 0 ? Interval<bool>::of(",
                  graph_[index].op == Op::kEqual ? "false" : "true", ") : ");
  }

  std::string element(bool on_intervals) const {
    std::string text;
    for (const int index : program_.stages.row.outputs) {
      text += define(index, "row." + variable(index));
    }
    for (const int index : program_.stages.column.outputs) {
      text += define(index, "column." + variable(index));
    }
    for (const int index : program_.stages.element) {
      const std::string value =
          (on_intervals ? if_apart(index) : "") + expression(graph_[index], on_intervals);
      const bool may_be_given = program_.pair_read && program_.pair_read->load == index;
      text += define(index, may_be_given ? concat("first_of(given..., ", value, ")") : value);
    }
    return concat(text, "    return {", variables(program_.results), "};\n  }\n");
  }

  std::string number(const Node& node, bool on_intervals) const {
    const std::string type = cuda_type(node.dtype);
    const std::string word = node.op == Op::kParameter ? concat("words[", node.value, "]")
                                                       : concat(static_cast<u64>(node.value), "UL");
    const std::string value = concat("from_word<", type, ">(", word, ")");
    return on_intervals ? concat("Interval<", type, ">::of(", value, ")") : value;
  }

  std::string expression(const Node& node, bool on_intervals) const {
    switch (node.op) {
      case Op::kBatch: return "b";
      case Op::kHead: return "h";
      case Op::kQuery: return "q";
      case Op::kKey: return on_intervals ? "kv" : "key.index()";
      case Op::kScore: return "score";
      case Op::kConstant:
      case Op::kParameter: return number(node, on_intervals);
      case Op::kLoad:
        return concat(on_intervals ? "bound_load<" : "load<", cuda_type(node.dtype), ", ",
                      cuda_type(program_.offset_type), ">(words + ",
                      program_.tensor_words[node.value], node.operands.empty() ? "" : ", ",
                      variables(node.operands), ")");
      default: break;
    }
    const std::string tag =
        concat("op::", info_of(node.op).name,
               node.op == Op::kCast ? concat("<", cuda_type(node.dtype), ">") : "", "{}");
    const bool divides_key = (node.op == Op::kFloorDivide || node.op == Op::kModulo) &&
                             graph_[node.operands[0]].op == Op::kKey &&
                             graph_[node.operands[1]].op == Op::kConstant;
    if (divides_key && !on_intervals) {
      return concat("key.apply(", tag, ", ", variable(node.operands[1]), ")");
    }
    const char* function = on_intervals
                               ? "op::bound"
                               : (node.approximate && !exact_ ? "op::approximate" : "op::apply");
    return concat(function, "(", tag, ", ", variables(node.operands), ")");
  }

  const Program& program_;
  const Graph& graph_;
  std::vector<Match> matches_;
  bool exact_;
};

}  // namespace

bool is_short(const Program& program) {
  constexpr int kLongest = 40;
  constexpr int kCostOfAnOutput = 4;
  int twice_cost = 2 * kCostOfAnOutput * (static_cast<int>(program.results.size()) - 1);
  for (const int index : program.stages.element) {
    twice_cost += 2 * cost_of(program.graph, program.graph[index]);
  }
  for (const int index : program.stages.column.nodes) {
    twice_cost += cost_of(program.graph, program.graph[index]);
  }
  return twice_cost <= 2 * kLongest;
}

std::string cuda_type(DType dtype) {
#define FOVEATE_NAME(Name, Type, text) #Type,
  constexpr const char* kNames[] = {FOVEATE_DTYPES(FOVEATE_NAME)};
#undef FOVEATE_NAME
  return kNames[static_cast<int>(dtype)];
}

std::string emit_functor(const Program& program, std::string_view name, bool bounds, bool exact) {
  return Emitter(program, exact).functor(name, bounds);
}

std::string emit_range(const Program& program, std::string_view name) {
  return Emitter(program, false).range(name);
}

}  // namespace foveate
