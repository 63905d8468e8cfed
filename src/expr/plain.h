// The functions of a call that gives none.
#pragma once

#include "foveate/function.h"

namespace foveate {

inline const Function& keep_all() {
  static const Function function{
      {{static_cast<std::int64_t>(Op::kConstant), {1, static_cast<std::int64_t>(DType::kBool)}}},
      0,
      {},
      {}};
  return function;
}

inline const Function& plain_score() {
  static const Function function{{{static_cast<std::int64_t>(Op::kScore), {}}}, 0, {}, {}};
  return function;
}

}  // namespace foveate
