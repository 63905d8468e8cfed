#include "src/expr/bind.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "foveate/error.h"
#include "src/common/lru_cache.h"
#include "src/expr/differentiate.h"
#include "src/expr/relax.h"

namespace foveate {
namespace {

// Taking the scale out of the slope keeps small gradients from underflowing in fp16. A slope that
// all pairs share is taken out whole.
std::vector<int> with_derivatives(Analysis& analysis, const Function& function,
                                  std::optional<PairRead>& pair_read) {
  Graph& graph = analysis.typed.graph;
  std::vector<Trainable> trainable;
  trainable.reserve(function.trainable.size());
  for (const int slot : function.trainable) {
    trainable.push_back({slot, function.tensors.at(slot).rank});
  }
  auto [results, reads] = differentiate(graph, analysis.result, trainable);
  if (pair_read) {
    const auto found = std::ranges::find(reads, pair_read->load);
    if (found != reads.end()) pair_read->derivative = static_cast<int>(found - reads.begin());
  }
  if (graph[results[0]].known_to_host()) {
    analysis.factor = std::exchange(results[0], graph.constant(1, DType::kFloat32));
  } else {
    const int scale = graph.operation(Op::kAbs, {graph.add({Op::kScale, DType::kFloat32})});
    const int least = graph.add({Op::kConstant, DType::kFloat32, {}, to_word(0x1p-10F)});
    analysis.factor = graph.operation(Op::kMaximum, {scale, least});
    results[0] = relaxed_operation(graph, Op::kDivide, {results[0], analysis.factor});
  }
  results.insert(results.begin(), analysis.result);
  return results;
}

std::shared_ptr<const Analysis> analyse_anew(const Function& function, Role role) {
  auto analysis = std::make_shared<Analysis>();
  analysis->typed = assign_types(function);
  Graph& graph = analysis->typed.graph;
  const int result = analysis->typed.result;
  if (role == Role::kMask && analysis->typed.dtype != DType::kBool) {
    throw TypeError(concat("mask_mod returns ", name_of(analysis->typed.dtype),
                           " but must return torch.bool: end it with a comparison or .bool()"));
  }
  if (role == Role::kMask && (graph[result].dependence & kOnScore) != 0) {
    throw ValueError("mask_mod reads the score, which only score_mod may");
  }
  const RelaxedScore roots = role != Role::kMask
                                 ? relax(graph, graph.cast(result, DType::kFloat32))
                                 : RelaxedScore{result, result, graph.constant(1, DType::kFloat32)};
  analysis->result = roots.score;
  analysis->factor = roots.factor;
  analysis->grain = grain_of(graph, result);
  analysis->heads_alike = heads_alike(graph, result);
  std::optional<PairRead> pair_read = pair_read_of(graph, roots.score);
  const std::vector<int> results = role == Role::kDerived
                                       ? with_derivatives(*analysis, function, pair_read)
                                       : std::vector{roots.score};

  const std::vector<Range> least = bound_nodes_for_small_inputs(graph);
  std::vector<bool> narrow(graph.size());
  for (const int index : graph.needed_by(results)) {
    narrow[index] = graph[index].type() == DType::kInt64 && fits_32_bits(least[index]);
    if (narrow[index]) analysis->assumed_narrow.push_back(index);
  }
  for (const bool factored : {false, true}) {
    if (!factored && (role == Role::kDerived || roots.core == roots.score)) continue;
    const std::vector<int> own =
        factored && role == Role::kScore ? std::vector{roots.core} : results;
    analysis->programs[factored][0] = lower(graph, own, narrow, pair_read);
    analysis->programs[factored][1] = lower(graph, own, {}, pair_read);
  }
  return analysis;
}

bool offsets_fit_32_bits(const TensorView& tensor) {
  i64 last = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.strides[axis] < 0) return false;
    last += (tensor.sizes[axis] - 1) * tensor.strides[axis];
  }
  return last <= std::numeric_limits<int>::max();
}

// Like a node's dependence, but blind to what these sizes make constant: b, where a tensor has one
// batch or is expanded over them, or a comparison that always holds.
Dependence variation(const Graph& graph, const Function& function, const std::vector<Range>& ranges,
                     int result) {
  const auto is_idle = [&](const Node& node, std::size_t axis) {
    if (node.op != Op::kLoad) return false;
    const TensorView& tensor = function.tensors[node.value];
    const Range index = ranges[node.operands[axis]];
    return tensor.strides[axis] == 0 && index.low >= 0 && index.high < tensor.sizes[axis];
  };
  std::vector<Dependence> varies(result + 1);
  for (int index = 0; index <= result; ++index) {
    const Node& node = graph[index];
    if (ranges[index].low == ranges[index].high && !is_real(node.dtype)) continue;
    varies[index] = node.operands.empty() ? node.dependence : node.dependence & kOnMemory;
    for (std::size_t at = 0; at < node.operands.size(); ++at) {
      if (!is_idle(node, at)) varies[index] |= varies[node.operands[at]];
    }
  }
  return varies[result];
}

std::vector<Word> words_for(const Program& program, const Function& function,
                            const std::vector<Range>& ranges) {
  std::vector<Word> words(program.word_count);
  std::ranges::transform(program.parameters, words.begin(),
                         [&](int node) { return ranges[node].low; });
  for (std::size_t slot = 0; slot < program.tensor_words.size(); ++slot) {
    if (program.tensor_words[slot] < 0) continue;
    const TensorView& tensor = function.tensors[slot];
    Word* own = &words[program.tensor_words[slot]];
    own[0] = reinterpret_cast<Word>(tensor.data);
    std::copy_n(tensor.strides.begin(), tensor.rank, own + 1);
  }
  return words;
}

void check_tensors(const Function& function, Role role) {
  for (const Instruction& instruction : function.code) {
    if (instruction.op != static_cast<i64>(Op::kTensor)) continue;
    const auto [slot, dtype, rank] = instruction.fields;
    if (slot >= std::ssize(function.tensors) || function.tensors[slot].rank != rank ||
        static_cast<i64>(function.tensors[slot].dtype) != dtype) {
      throw ValueError(concat("captured tensor ", slot, " of ", name_of(role),
                              " is missing, or has another dtype or rank than was recorded"));
    }
  }
}

}  // namespace

std::shared_ptr<const Analysis> analyse(const Function& function, Role role) {
  constexpr int kStructuresKept = 1024;
  static auto& analyses = *new LruCache<Analysis>(kStructuresKept);
  std::string key;
  key.reserve(function.code.size() * sizeof(Instruction) + 8);
  append_bytes(key, function.code.data(), function.code.size());
  append_bytes(key, &function.result);
  append_bytes(key, &role);
  if (role == Role::kDerived) {
    append_bytes(key, function.trainable.data(), function.trainable.size());
  }
  return analyses.get(key, [&] { return analyse_anew(function, role); });
}

BoundFunction bind(const Function& function, Role role, MaskShape shape, float scale) {
  BoundFunction bound;
  check_tensors(function, role);
  bound.analysis = analyse(function, role);
  const Analysis& analysis = *bound.analysis;
  const Graph& graph = analysis.typed.graph;
  const auto below = [](i64 size) { return Range{0, std::max<i64>(size, 1) - 1}; };
  const Box box{below(shape.batches), below(shape.heads), below(shape.queries), below(shape.keys)};
  const std::vector<Range> ranges = bound_nodes(graph, box, function, scale);

  const bool narrow = std::ranges::all_of(analysis.assumed_narrow,
                                          [&](int node) { return fits_32_bits(ranges[node]); }) &&
                      std::ranges::all_of(function.tensors, offsets_fit_32_bits);
  const auto factor = from_word<float>(ranges[analysis.factor].low);
  // Far from 1, the factor or the core could overflow where their product would not.
  const bool factored = role == Role::kDerived || (factor > 0x1p-40F && factor < 0x1p40F);
  bound.factor = factored ? factor : 1;
  bound.program = &analysis.programs[factored][narrow ? 0 : 1];
  bound.words = words_for(*bound.program, function, ranges);
  bound.varies = variation(graph, function, ranges, analysis.result);
  bound.always_true = role == Role::kMask && ranges[analysis.result].low != 0;

  for (const Access& access : analysis.typed.accesses) {
    const i64 size = function.tensors[access.tensor].sizes[access.axis];
    const Range index = ranges[access.node];
    if (index.low < -size || index.high >= size) bound.unsure.push_back(access);
  }
  return bound;
}

}  // namespace foveate
