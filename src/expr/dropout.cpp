#include "src/expr/dropout.h"

#include <algorithm>

#include "kernels/base.h"

namespace foveate {

Function dropout_mask(const Dropout& dropout) {
  Function mask;
  const auto with = [&](Op op, int value, i64 constant) {
    return mask.add(op, value, mask.add_constant(constant));
  };
  const auto fold = [&](int value, int bits) {
    const int high = with(Op::kAnd, with(Op::kShiftRight, value, bits), (1 << (32 - bits)) - 1);
    return mask.add(Op::kXor, value, high);
  };
  // The multipliers are those of Chris Wellons's public-domain hash "lowbias32".
  const auto stir = [&](int value) {
    return with(Op::kMultiply, fold(with(Op::kMultiply, value, 0x7feb352d), 15), 0x846ca68b);
  };
  const auto absorb = [&](int state, Op axis) {
    const int position = mask.add(Op::kCast, mask.add(axis), static_cast<i64>(DType::kInt32));
    return fold(stir(fold(mask.add(Op::kAdd, state, position), 16)), 16);
  };
  const int seed = mask.add_tensor(dropout.seed);
  const auto along = [&](int half, Op axis) {
    return absorb(absorb(absorb(with(Op::kSubscript, seed, half), Op::kBatch), Op::kHead), axis);
  };
  const int of_query = along(0, Op::kQuery);
  const int hash = stir(mask.add(Op::kXor, of_query, along(1, Op::kKey)));
  const auto least =
      static_cast<i64>(std::min(dropout.probability * 0x1p32, 0x1p32 - 1)) - (i64{1} << 31);
  mask.result = mask.add(Op::kLessEqual, mask.add_integer(least), hash);
  return mask;
}

}  // namespace foveate
