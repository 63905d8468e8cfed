// Each kernel's constants, listed once. A field added here reaches the generated source and the
// key of its module.
#pragma once

#include <string>
#include <tuple>
#include <type_traits>

#include "kernels/params/forward.h"
#include "kernels/params/gather.h"
#include "kernels/params/indexer.h"
#include "src/common/text.h"

namespace foveate::cuda {

template <class Member>
struct Field {
  const char* name;
  Member member;
  bool starts_line;  // In the source.
};

template <class Shape>
struct Fields;

// clang-format off
#define FOVEATE_FIELDS(Type, ...) \
  template <> struct Fields<Type> { \
    using Shape = Type; \
    static constexpr const char* kType = #Type; \
    static constexpr std::tuple kList{__VA_ARGS__}; \
  };
#define LINE(name) Field<decltype(&Shape::name)>{#name, &Shape::name, true}
#define NEXT(name) Field<decltype(&Shape::name)>{#name, &Shape::name, false}

FOVEATE_FIELDS(ForwardShape,
  LINE(warpgroups), NEXT(tile_keys), NEXT(stages), NEXT(query_in_registers),
  LINE(blocks_per_sm), NEXT(head_size), NEXT(value_size), NEXT(aligned_output), NEXT(drops),
  LINE(run_keys), NEXT(pooled_keys), NEXT(line), NEXT(varlen), NEXT(page_size),
  NEXT(warps), NEXT(cluster))
FOVEATE_FIELDS(BackwardShape,
  LINE(pass), NEXT(warpgroups), NEXT(tile_columns), NEXT(run_columns), NEXT(line),
  LINE(stages), NEXT(head_size), NEXT(value_size),
  LINE(plain_score), NEXT(drops), NEXT(exact_sums), NEXT(aligned_output), NEXT(warps))
FOVEATE_FIELDS(GatherShape,
  NEXT(job), NEXT(columns), NEXT(value_columns), NEXT(format), NEXT(sums),
  NEXT(warps), NEXT(portable_stages))
FOVEATE_FIELDS(IndexerShape, NEXT(warpgroups), NEXT(heads), NEXT(columns), NEXT(warps))

#undef NEXT
#undef LINE
#undef FOVEATE_FIELDS
// clang-format on

inline std::string literal(int value) { return std::to_string(value); }
inline std::string literal(bool value) { return value ? "true" : "false"; }
inline std::string literal(Pass value) { return concat("Pass{", static_cast<int>(value), "}"); }
inline std::string literal(GatherJob value) {
  return concat("GatherJob{", static_cast<int>(value), "}");
}
inline std::string literal(RowFormat value) {
  return concat("RowFormat{", static_cast<int>(value), "}");
}
inline std::string literal(KeySums value) {
  return concat("KeySums{", static_cast<int>(value), "}");
}
inline std::string literal(const WarpGrid& warps) {
  return concat("{", warps.down, ", ", warps.strips, ", ", warps.slices, ", ", warps.element_bytes,
                "}");
}

struct AnyValue {
  template <class T>
  operator T() const;
};

template <class Shape, class... Listed>
constexpr bool has_more_than(const std::tuple<Listed...>& /*fields*/) {
  return requires { Shape{std::conditional_t<true, AnyValue, Listed>{}..., AnyValue{}}; };
}

template <class Shape, class Visit>
void for_each_field(const Shape& shape, Visit visit) {
  static_assert(!has_more_than<Shape>(Fields<Shape>::kList), "a field is missing from its list");
  std::apply([&](const auto&... field) { (visit(field, shape.*field.member), ...); },
             Fields<Shape>::kList);
}

// The line of source that defines `kShape`.
template <class Shape>
std::string definition_of(const Shape& shape) {
  std::string list;
  for_each_field(shape, [&](const auto& field, const auto& value) {
    const char* gap = field.starts_line ? "\n    " : (list.empty() ? "" : " ");
    list += concat(list.empty() ? "" : ",", gap, ".", field.name, " = ", literal(value));
  });
  return concat("constexpr ", Fields<Shape>::kType, " kShape{", list, "};\n");
}

template <class Shape>
void append_fields(std::string& key, const Shape& shape) {
  for_each_field(shape, [&](const auto&, const auto& value) { append_bytes(key, &value); });
}

}  // namespace foveate::cuda
