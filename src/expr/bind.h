// Joins a function's structure, which is analysed once, with one call's sizes, numbers and tensors.
#pragma once

#include <memory>
#include <vector>

#include "foveate/block_mask.h"
#include "src/common/text.h"
#include "src/expr/bounds.h"
#include "src/expr/grain.h"
#include "src/expr/program.h"
#include "src/expr/typing.h"

namespace foveate {

// With kDerived, a program gives the whole score, its derivative divided by the factor, and then
// the rest of what `differentiate` returns.
enum class Role : u8 { kMask, kScore, kDerived };

inline const char* name_of(Role role) { return role == Role::kMask ? "mask_mod" : "score_mod"; }

struct Analysis {
  TypedFunction typed;
  int result = 0, factor = 0;
  Grain grain;
  i64 heads_alike = 0;
  std::vector<int> assumed_narrow;  // Nodes that must fit 32 bits for the narrow programs.
  Program programs[2][2];           // [leaves the factor to the softmax][wide]
};

std::shared_ptr<const Analysis> analyse(const Function& function, Role role);

struct BoundFunction {
  std::shared_ptr<const Analysis> analysis;
  const Program* program = nullptr;
  std::vector<Word> words;
  float factor = 1;       // A score (then it is positive) or a slope is this times the program's.
  Dependence varies = 0;  // What the result can vary with, at these sizes.
  bool always_true = false;    // For a mask: these sizes and numbers leave nothing masked.
  u64 snapshot = 0;            // See AttentionArguments.
  std::vector<Access> unsure;  // The indices that may be out of range.

  bool is_plain_score() const { return program->graph[program->result].op == Op::kScore; }

  // With what else a result follows from, a cache's key. It does not see into tensors, but tells
  // snapshots apart.
  template <class... Others>
  std::string key_with(const Others&... others) const {
    std::string key;
    key.reserve(2 * sizeof(u64) + (sizeof others + ...) + words.size() * sizeof(Word));
    append_bytes(key, &program->id), append_bytes(key, &snapshot),
        (append_bytes(key, &others), ...);
    append_bytes(key, words.data(), words.size());
    return key;
  }
};

BoundFunction bind(const Function& function, Role role, MaskShape shape, float scale = 1);

}  // namespace foveate
