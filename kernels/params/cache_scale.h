#pragma once

#include "kernels/params/alarm.h"

namespace foveate {

// What the values in an e4m3 cache are multiplied by to give the real ones.
struct CacheScale {
  float number = 1;
  const float* by_head = nullptr;  // In the number's place.
  i64 stride = 0;

  FOVEATE_INLINE float of(int key_head) const {
    return by_head == nullptr ? number : by_head[key_head * stride];
  }
  FOVEATE_INLINE static bool is_sound(float scale) {
    return scale != 0 && scale >= kLowestFloat && scale <= -kLowestFloat;
  }
};

struct CacheScales {
  CacheScale keys, values;
  int key_heads = 0;

  // Takes the heads `first`, `first + step`, ...
  FOVEATE_INLINE void check(i64 first, i64 step, Alarm alarm) const {
    for (i64 head = first; head < key_heads; head += step) {
      const int own = static_cast<int>(head);
      if (!CacheScale::is_sound(keys.of(own))) alarm.raise(Fault::kScale, 0, head);
      if (!CacheScale::is_sound(values.of(own))) alarm.raise(Fault::kScale, 1, head);
    }
  }
};

}  // namespace foveate
