// The CPU's loops know no Ends, so a call that has rows past one runs on copies.
#pragma once

#include <vector>

#include "src/plan/work.h"

namespace foveate::cpu {

class ClearedCopies {
 public:
  // Points `tensor` at a copy with zeros from `end` on, if it has any such rows.
  void replace(TensorView& tensor, End end);

 private:
  std::vector<std::vector<std::byte>> copies_;
};

}  // namespace foveate::cpu
