// Any held value in 64 bits: how numbers travel to kernels and through the host's passes.
#pragma once

#include "kernels/base.h"

namespace foveate {

using Word = i64;

template <class T>
FOVEATE_INLINE Word to_word(T value) {
  if constexpr (Real<T>) return bit_cast<Choose<kSame<T, float>, int, i64>>(value);
  if constexpr (!Real<T>) return value;
}

template <class T>
FOVEATE_INLINE T from_word(Word word) {
  if constexpr (Real<T>) return bit_cast<T>(static_cast<Choose<kSame<T, float>, int, i64>>(word));
  if constexpr (!Real<T>) return static_cast<T>(word);
}

}  // namespace foveate
