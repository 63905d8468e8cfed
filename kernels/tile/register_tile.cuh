// A warp's 16 rows of a matrix, spread over its lanes as the tensor cores want them.
#pragma once

#include "kernels/expr/element.h"
#include "kernels/hw/memory.cuh"

namespace foveate {

// A thread holds two rows, 8 apart, and of each a pair of columns in every 8. The four lanes of a
// quad share their rows.
constexpr int kThreadRows = 2;
constexpr int kQuad = 4;

FOVEATE_INLINE int row_in_warp(int row) { return lane_index() / kQuad + 8 * row; }
FOVEATE_INLINE int column_in_tile(int slot) {
  return slot / 2 * 8 + slot % 2 + threadIdx.x % kQuad * 2;
}
// How many of this thread's columns lie before `column`.
FOVEATE_INLINE int slots_before(int column) {
  return column / 8 * 2 + min(max(column % 8 - column_in_tile(0), 0), 2);
}

template <class Element>
FOVEATE_INLINE u32 pack_pair(float low, float high) {
  static_assert(sizeof(Element) == 2);
  u32 pair;
  if constexpr (kSame<Element, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

template <class Element>
FOVEATE_INLINE float half_of_pair(u32 pair, int half) {
  return decode(Element{static_cast<u16>(pair >> 16 * half)});
}

template <class Element>
FOVEATE_INLINE void store_pair(Element* to, float low, float high) {
  if constexpr (kSame<Element, float>) {
    *reinterpret_cast<float2*>(to) = {low, high};
  } else {
    *reinterpret_cast<u32*>(to) = pack_pair<Element>(low, high);
  }
}

template <int kColumns, class Sum = float>
struct Accumulator {
  static constexpr int kSlots = kColumns / kQuad;
  Sum values[kThreadRows * kSlots];

  FOVEATE_INLINE Sum& at(int row, int slot) { return values[slot / 2 * 4 + row * 2 + slot % 2]; }

  template <class Visit>
  FOVEATE_INLINE void for_each(Visit visit) {
    FOVEATE_UNROLL for (int i = 0; i < kThreadRows * kSlots; ++i) {
      visit(values[i], i / 2 % 2, i / 4 * 2 + i % 2);
    }
  }

  FOVEATE_INLINE void clear() {
    for_each([](Sum& value, int, int) { value = 0; });
  }

  FOVEATE_INLINE void scale_rows(const float (&factors)[kThreadRows]) {
    for_each([&](float& value, int row, int) { value *= factors[row]; });
  }

  // Columns [16 step, 16 step + 16) in 16 bits.
  template <class Element>
  FOVEATE_INLINE void pack(int step, u32 (&to)[4]) const {
    FOVEATE_UNROLL for (int i = 0; i < 4; ++i) {
      to[i] = pack_pair<Element>(values[8 * step + 2 * i], values[8 * step + 2 * i + 1]);
    }
  }

  // With kAligned, `to` and `columns` allow stores of two. Only the last kPadding columns may be
  // missing.
  template <bool kAligned, int kPadding = 16, class Stored>
  FOVEATE_INLINE void store_row(int row, Stored* to, int columns) {
    FOVEATE_UNROLL for (int slot = 0; slot < kSlots; slot += 2) {
      const int column = column_in_tile(slot);
      const float low = at(row, slot), high = at(row, slot + 1);
      const int left = slot < kSlots - kPadding / kQuad ? 2 : columns - column;
      if constexpr (kAligned) {
        if (left > 0) store_pair(to + column, low, high);
      } else {
        if (left > 0) to[column] = encode<Stored>(low);
        if (left > 1) to[column + 1] = encode<Stored>(high);
      }
    }
  }

  // The whole warp calls this. Neighbours swap halves first, so that each store fills its sectors.
  template <class Element>
  FOVEATE_INLINE void stream_row(int row, Element* to, bool write) {
    to = as_base(to + column_in_tile(0) + threadIdx.x % 2 * 6);
    FOVEATE_UNROLL for (int slot = 0; slot < kSlots; slot += 4) {
      if constexpr (kSame<Element, float>) {
        float early[] = {at(row, slot), at(row, slot + 1)},
              late[] = {at(row, slot + 2), at(row, slot + 3)};
        FOVEATE_UNROLL for (int i = 0; i < 2; ++i) transpose_pair(early[i], late[i], 1);
        if (write) store_global(to + slot * kQuad, {early[0], early[1], late[0], late[1]});
      } else {
        u32 early = pack_pair<Element>(at(row, slot), at(row, slot + 1)),
            late = pack_pair<Element>(at(row, slot + 2), at(row, slot + 3));
        transpose_pair(early, late, 1);
        if (write) store_once(to + slot * kQuad, early, late);
      }
    }
  }

  // Keeps the compiler from moving accesses across the start or end of an asynchronous matmul.
  FOVEATE_INLINE void pin() {
    if constexpr (kSame<Sum, int>) {
      for_each([](int& value, int, int) { asm volatile("" : "+r"(value)::"memory"); });
    } else {
      for_each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
    }
  }
};

// A left operand, in steps of 16 columns.
template <class Element, int kColumns>
struct RegisterTile {
  static constexpr int kSteps = kColumns / 16;
  u32 steps[kSteps][4];

  FOVEATE_INLINE void round_from(const Accumulator<kColumns>& from) {
    FOVEATE_UNROLL for (int step = 0; step < kSteps; ++step) {
      from.template pack<Element>(step, steps[step]);
    }
  }
  FOVEATE_INLINE float at(int row, int slot) const {
    return half_of_pair<Element>(steps[slot / 4][slot / 2 % 2 * 2 + row], slot % 2);
  }
  // As an accumulator's. The values are rounded again.
  template <class Visit>
  FOVEATE_INLINE void for_each(Visit visit) {
    FOVEATE_UNROLL for (int i = 0; i < 4 * kSteps; ++i) {
      const int row = i % 2, slot = i / 2 * 2;
      float low = at(row, slot), high = at(row, slot + 1);
      visit(low, row, slot), visit(high, row, slot + 1);
      steps[i / 4][i % 4] = pack_pair<Element>(low, high);
    }
  }
  FOVEATE_INLINE void clear(int row, int slot) {
    steps[slot / 4][slot / 2 % 2 * 2 + row] &= 0xffff0000U >> slot % 2 * 16;
  }
  FOVEATE_INLINE const auto& step(int index) const { return steps[index]; }
};

template <int kColumns>
struct RegisterTile<float, kColumns> {
  Accumulator<kColumns> exact;

  FOVEATE_INLINE void round_from(const Accumulator<kColumns>& from) { exact = from; }
};

}  // namespace foveate
