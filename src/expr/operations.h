// From an Op and its operands' type, known at run time, to the templates that compute it.
#pragma once

#include "foveate/function.h"
#include "kernels/expr/interval.h"
#include "src/common/dtype.h"

namespace foveate {

enum class Family : u8 {
  kStructure,
  kArithmetic,
  kRounding,
  kReal,
  kComparison,
  kBitwise,
  kInteger
};

struct OpInfo {
  const char* name;
  int arity;  // How many of an instruction's fields, from the first, are operands.
  Family family;
};
OpInfo info_of(Op op);

template <class... Types>
struct Operands {};

template <Family kFamily, class T>
constexpr bool kAccepts = kFamily == Family::kRounding || kFamily == Family::kReal ? Real<T>
                          : kFamily == Family::kBitwise                            ? !Real<T>
                          : kFamily == Family::kInteger ? !Real<T> && !kSame<T, bool>
                                                        : !kSame<T, bool>;

template <class Result, class T, class Visit>
FOVEATE_INLINE Result with_operation_on(Op op, DType dtype, Visit visit) {
  switch (op) {
#define FOVEATE_CASE(Name, arity, Kind)                                              \
  case Op::k##Name:                                                                  \
    if constexpr (kAccepts<Family::k##Kind, T>) {                                    \
      return visit(op::Name{}, Choose<(arity) == 1, Operands<T>, Operands<T, T>>{}); \
    }                                                                                \
    return {};
    FOVEATE_OPERATIONS(FOVEATE_CASE)
    FOVEATE_CASE(Position, 2, Integer)
#undef FOVEATE_CASE
    case Op::kSelect: return visit(op::Select{}, Operands<bool, T, T>{});
    case Op::kCast:
      return with_stored_type(dtype, [&]<class Stored>() -> Result {
        if constexpr (kDTypeOf<Stored> <= DType::kFloat64) {
          return visit(op::Cast<Stored>{}, Operands<T>{});
        }
        return {};
      });
    default: return {};
  }
}

// Calls `visit(op::Name{}, Operands<...>{})`. `operand` is the type of the last operand, and
// `dtype` that of the result. Leaves and loads give an empty Result.
template <class Result, class Visit>
FOVEATE_INLINE Result with_operation(Op op, DType dtype, DType operand, Visit visit) {
  return with_stored_type(operand, [&]<class Stored>() {
    return with_operation_on<Result, Held<Stored>>(op, dtype, visit);
  });
}

}  // namespace foveate
