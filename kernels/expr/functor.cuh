// What generated functors are written with.
//
// A functor holds the call's numbers and pointers in `words`. `row(b, h, q)` and
// `column(b, h, key)` compute the hoisted values, and `element(row, column, score)` the rest.
#pragma once

#include "kernels/expr/approximate.cuh"
#include "kernels/expr/word.h"

namespace foveate {

template <class T>
using Plain = T;

struct CapturedShare {
  float amount;
  i64 offset;
};

// A score with its derivatives: by the product, and by each read of a trainable tensor.
template <int kReads>
struct Derived {
  float score, slope;
  CapturedShare reads[kReads + 1];
};

FOVEATE_INLINE float score_in(float score) { return score; }
template <int kReads>
FOVEATE_INLINE float score_in(const Derived<kReads>& derived) {
  return derived.score;
}

// A functor with a read such as `bias[h, q, kv]` says which slice of the tensor that is.
template <class Functor>
concept ReadsPairs = requires { typename Functor::Entry; };
struct PairSlice {
  i64 outer, inner;  // Its indices. Those that the tensor lacks are 0, and come first.
  i64 lines, entries;
};

FOVEATE_INLINE auto first_of(auto first, auto...) { return first; }

// `tensor` points at a captured tensor's words: its address, then its strides.
template <class Stored, class Offset, class... Positions>
FOVEATE_INLINE Held<Stored> load(const Word* tensor, Positions... positions) {
  op::Wrapping<Offset> offset = 0;
  [[maybe_unused]] int axis = 0;
  ((offset += static_cast<op::Wrapping<Offset>>(tensor[++axis]) * positions), ...);
  return load_element(reinterpret_cast<const Stored*>(tensor[0]) + offset);
}

// A key position in a tile that starts at a multiple of kTile. Where kTile divides n, `kv // n` is
// the same for the whole tile, so the compiler computes it, and all that follows from it, once.
template <int kTile>
struct Key {
  int start, offset;

  FOVEATE_INLINE int index() const { return op::apply(op::Add{}, start, offset); }

  template <class T>
  FOVEATE_INLINE T apply(op::FloorDivide op, T n) const {
    return op::apply(op, static_cast<T>(n > 0 && n % kTile == 0 ? start : index()), n);
  }

  template <class T>
  FOVEATE_INLINE T apply(op::Modulo op, T n) const {
    if (n > 0 && n % kTile == 0) return op::apply(op, static_cast<T>(start), n) + offset;
    return op::apply(op, static_cast<T>(index()), n);
  }
};

}  // namespace foveate
