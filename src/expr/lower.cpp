#include <algorithm>
#include <atomic>
#include <utility>

#include "src/expr/program.h"

namespace foveate {
namespace {

class Lowering {
 public:
  Lowering(const Graph& source, const std::vector<bool>& narrow)
      : source_(source), narrow_(narrow), lowered_(source.size()) {
    program_.offset_type = narrow.empty() ? DType::kInt64 : DType::kInt32;
  }

  Program run(std::span<const int> results, const std::optional<PairRead>& pair_read) && {
    const auto on_host = [](const Node& node) { return node.known_to_host(); };
    for (const int index : source_.needed_by(results, on_host)) lowered_[index] = lower(index);
    for (const int index : results) {
      program_.results.push_back(program_.graph.cast(lowered_[index], source_[index].type()));
    }
    program_.result = program_.results.front();
    if (pair_read) {
      PairRead& read = program_.pair_read.emplace(*pair_read);
      for (int* node : {&read.load, &read.lines, &read.entries}) *node = lowered_[*node];
    }
    lay_out_words();
    program_.stages = hoist(program_.graph, program_.results, kOnQuery);
    program_.packed_stages = hoist(program_.graph, program_.results, kOnQuery | kOnHead);
    static std::atomic<u64> programs;
    program_.id = ++programs;
    return std::move(program_);
  }

 private:
  DType type_of(int index) const {
    const DType type = source_[index].type();
    return type == DType::kInt64 && !narrow_.empty() && narrow_[index] ? DType::kInt32 : type;
  }

  int lower(int index) {
    Graph& graph = program_.graph;
    Node node = source_[index];
    const DType type = type_of(index);
    if (node.op == Op::kConstant) return graph.cast(graph.add(node), type);
    if (node.known_to_host()) {
      program_.parameters.push_back(index);
      return graph.add({Op::kParameter, type, {}, std::ssize(program_.parameters) - 1});
    }
    if (node.operands.empty() && node.op != Op::kLoad) {
      return graph.add({node.op, is_real(type) ? type : DType::kInt32});
    }
    for (int& operand : node.operands) operand = lowered_[operand];
    if (node.op == Op::kLoad) {
      for (int& position : node.operands) position = graph.cast(position, program_.offset_type);
      return graph.add(std::move(node));
    }
    if (node.op == Op::kCast) {
      return graph.cast(node.operands[0], node.dtype == DType::kInt64 ? type : node.dtype);
    }
    // An operation is as wide as the widest of its operands and its result.
    const auto is_wide = [&](int operand) { return graph[operand].type() == DType::kInt64; };
    if (type == DType::kInt64 || std::ranges::any_of(node.operands, is_wide)) {
      for (int& operand : node.operands) {
        if (graph[operand].type() == DType::kInt32) operand = graph.cast(operand, DType::kInt64);
      }
    }
    return graph.cast(graph.operation(node.op, node.operands, node.approximate), type);
  }

  void lay_out_words() {
    program_.word_count = static_cast<int>(program_.parameters.size());
    for (const int index : program_.graph.needed_by(program_.results)) {
      const Node& node = program_.graph[index];
      if (node.op != Op::kLoad) continue;
      std::vector<int>& starts = program_.tensor_words;
      starts.resize(std::max<std::size_t>(starts.size(), node.value + 1), -1);
      if (starts[node.value] >= 0) continue;
      starts[node.value] = program_.word_count;
      program_.word_count += 1 + static_cast<int>(node.operands.size());
    }
    program_.word_count = std::max(program_.word_count, 1);  // C++ has no empty arrays.
  }

  const Graph& source_;
  const std::vector<bool>& narrow_;
  std::vector<int> lowered_;
  Program program_;
};

}  // namespace

Program lower(const Graph& source, std::span<const int> results, const std::vector<bool>& narrow,
              const std::optional<PairRead>& pair_read) {
  return Lowering(source, narrow).run(results, pair_read);
}

}  // namespace foveate
