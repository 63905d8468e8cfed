// Each kernel's constants, listed once. Its generated source, the key of its module and its name
// all follow from that list. A name is read by finding the candidate that has it.
#pragma once

#include <string>
#include <tuple>
#include <type_traits>

#include "kernels/params/decode.h"
#include "kernels/params/forward.h"
#include "kernels/params/gather.h"
#include "kernels/params/indexer.h"
#include "src/common/text.h"

namespace foveate::cuda {

// How a field that a family chooses shows in a name, behind the tile. One that follows from the
// problem has no mark.
struct Spelling {
  const char* mark = nullptr;    // Before a number, or for true.
  const char* otherwise = "";    // For false.
  int implied = 0;               // A number that is left out.
  bool with_warpgroups = false;  // Without them, nobody chooses it.
};

template <class Member>
struct Field {
  const char* name;
  Member member;
  Spelling spelling;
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
#define FIELD(name, ...) Field<decltype(&Shape::name)>{#name, &Shape::name, {__VA_ARGS__}}

FOVEATE_FIELDS(ForwardShape,
  FIELD(warpgroups), FIELD(tile_keys), FIELD(stages, .mark = "-s"),
  FIELD(query_in_registers, .mark = "-regs", .otherwise = "-smem", .with_warpgroups = true),
  FIELD(blocks_per_sm, .mark = "-b", .implied = 1, .with_warpgroups = true),
  FIELD(head_size), FIELD(value_size), FIELD(aligned_output), FIELD(drops),
  FIELD(run_keys), FIELD(pooled_keys), FIELD(line), FIELD(varlen), FIELD(page_size),
  FIELD(e4m3_keys),
  FIELD(warps, .mark = "-w"), FIELD(cluster, .mark = "-c", .implied = 1), FIELD(bias_bytes),
  FIELD(has_ends), FIELD(heads, .mark = "-h", .implied = 1), FIELD(splits),
  FIELD(bundle_rows), FIELD(inverted), FIELD(tangents), FIELD(eight_bits, .mark = "-fp8"),
  FIELD(plain_score), FIELD(values_first, .mark = "-vfirst"), FIELD(trades_weights),
  FIELD(is_cut, .mark = "-cut"))
FOVEATE_FIELDS(NarrowingShape,
  FIELD(head_size), FIELD(value_size), FIELD(tile_keys), FIELD(shares_key_scale), FIELD(paged),
  FIELD(e4m3_keys))
FOVEATE_FIELDS(BackwardShape,
  FIELD(pass), FIELD(warpgroups), FIELD(warps, .mark = "-w"), FIELD(tile_columns),
  FIELD(run_columns), FIELD(line), FIELD(stages, .mark = "-s"), FIELD(paired, .mark = "-pair"),
  FIELD(head_size), FIELD(value_size),
  FIELD(plain_score), FIELD(drops), FIELD(exact_sums), FIELD(aligned_output),
  FIELD(owns_queries), FIELD(relays, .mark = "-relay"), FIELD(in_order),
  FIELD(leaves_bias), FIELD(bias_bytes), FIELD(has_ends), FIELD(bundle_rows),
  FIELD(doubts_keys), FIELD(copied_columns))
FOVEATE_FIELDS(DecodeShape,
  FIELD(head_size), FIELD(value_size), FIELD(e4m3_keys), FIELD(stages, .mark = "-s"),
  FIELD(blocks_per_sm, .mark = "-b", .implied = 1))
FOVEATE_FIELDS(GatherShape,
  FIELD(job), FIELD(columns), FIELD(value_columns), FIELD(format), FIELD(sums),
  FIELD(selects), FIELD(own_values), FIELD(source),
  FIELD(warps), FIELD(portable_stages), FIELD(portable_slots), FIELD(unites), FIELD(narrow_heads))
FOVEATE_FIELDS(IndexerShape,
  FIELD(warpgroups), FIELD(heads), FIELD(columns), FIELD(warps), FIELD(by_rows), FIELD(rectifies),
  FIELD(exponentiates), FIELD(spare_heads), FIELD(scaled), FIELD(block_size), FIELD(sums_blocks))

#undef FIELD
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
inline std::string literal(SlotSource value) {
  return concat("SlotSource{", static_cast<int>(value), "}");
}
inline std::string literal(KeySums value) {
  return concat("KeySums{", static_cast<int>(value), "}");
}
inline std::string literal(const WarpGrid& warps) {
  return concat("{", warps.down, ", ", warps.strips, ", ", warps.slices, ", ", warps.element_bytes,
                ", ", warps.copies_floats, "}");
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

// The source that defines `kShape`.
template <class Shape>
std::string definition_of(const Shape& shape) {
  std::string list;
  for_each_field(shape, [&](const auto& field, const auto& value) {
    list += concat("\n    .", field.name, " = ", literal(value), ",");
  });
  return concat("constexpr ", Fields<Shape>::kType, " kShape{", list, "};\n");
}

template <class Shape>
void append_fields(std::string& key, const Shape& shape) {
  for_each_field(shape, [&](const auto&, const auto& value) { append_bytes(key, &value); });
}

// How every name starts.
inline std::string tile_name(int rows, int columns) {
  return std::to_string(rows) + "x" + std::to_string(columns);
}

inline std::string spelt(const Spelling& spelling, int value) {
  return value == spelling.implied ? "" : spelling.mark + std::to_string(value);
}
inline std::string spelt(const Spelling& spelling, bool value) {
  return value ? spelling.mark : spelling.otherwise;
}
inline std::string spelt(const Spelling& spelling, const WarpGrid& warps) {
  return spelt(spelling, warps.threads() / 32);
}

// The marks of the fields that were chosen, such as "-s2-regs".
template <class Shape>
std::string marks_of(const Shape& shape) {
  std::string marks;
  for_each_field(shape, [&](const auto& field, const auto& value) {
    const Spelling& spelling = field.spelling;
    if (spelling.mark == nullptr) return;
    if constexpr (requires { shape.warps; }) {
      if (spelling.with_warpgroups && shape.warps.portable()) return;
    }
    if constexpr (requires { spelt(spelling, value); }) marks += spelt(spelling, value);
  });
  return marks;
}

}  // namespace foveate::cuda
