// From a DType to facts about it and to its C++ type.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <type_traits>

#include "foveate/tensor.h"
#include "kernels/expr/element.h"
#include "src/common/text.h"

namespace foveate {

template <class Visit>
FOVEATE_INLINE auto with_stored_type(DType dtype, Visit visit) {
  switch (dtype) {
#define FOVEATE_CASE(Name, Type, text) \
  case DType::k##Name: return visit.template operator()<Type>();
    FOVEATE_DTYPES(FOVEATE_CASE)
#undef FOVEATE_CASE
  }
  __builtin_unreachable();
}

// For the dtypes that query, key and value may have.
template <class Visit>
FOVEATE_INLINE auto with_float_type(DType dtype, Visit visit) {
  if (dtype == DType::kBFloat16) return visit.template operator()<BFloat16>();
  if (dtype == DType::kFloat16) return visit.template operator()<Half>();
  return visit.template operator()<float>();
}

template <class T>
constexpr DType kDTypeOf = DType::kBool;
#define FOVEATE_SPECIALIZE(Name, Type, text) \
  template <>                                \
  inline constexpr DType kDTypeOf<Type> = DType::k##Name;
FOVEATE_DTYPES(FOVEATE_SPECIALIZE)
#undef FOVEATE_SPECIALIZE

// The type that holds this dtype's values in arithmetic.
FOVEATE_INLINE DType held(DType dtype) {
  return with_stored_type(dtype, []<class Stored>() { return kDTypeOf<Held<Stored>>; });
}

FOVEATE_INLINE int size_of(DType dtype) {
  return with_stored_type(dtype, []<class Stored>() { return int{sizeof(Stored)}; });
}

inline bool is_real(DType dtype) {
  return held(dtype) == DType::kFloat32 || dtype == DType::kFloat64;
}

inline bool is_read_only(DType dtype) { return dtype > DType::kFloat64; }

inline std::string name_of(DType dtype) {
#define FOVEATE_NAME(Name, Type, text) "torch." text,
  constexpr const char* kNames[] = {FOVEATE_DTYPES(FOVEATE_NAME)};
#undef FOVEATE_NAME
  return kNames[static_cast<int>(dtype)];
}

inline std::span<const i64> sizes_of(const TensorView& tensor) {
  return {tensor.sizes.data(), static_cast<std::size_t>(tensor.rank)};
}

inline bool is_empty(const TensorView& tensor) {
  return std::ranges::count(sizes_of(tensor), 0) > 0;
}

inline std::string shape_of(const TensorView& tensor) {
  return concat("[", join(sizes_of(tensor), ", "), "]");
}

}  // namespace foveate
