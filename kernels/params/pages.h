#pragma once

#include "kernels/params/alarm.h"

namespace foveate {

struct KeyPlace {
  int page, row;  // The page is -1 if there is none.
};

// Without a table, each batch is one page.
struct Pages {
  const int* table;
  i64 strides[2];
  u32 size, count;

  FOVEATE_INLINE int entry(int batch, u32 index) const {
    return table[batch * strides[0] + index * strides[1]];
  }
  FOVEATE_INLINE KeyPlace place(int batch, u32 key) const {
    if (table == nullptr) return {batch, static_cast<int>(key)};
    const u32 page = entry(batch, key / size);
    return {page < count ? static_cast<int>(page) : -1, static_cast<int>(key % size)};
  }
  // The page of an entry that is in use.
  FOVEATE_INLINE int checked(int batch, u32 index, Alarm alarm) const {
    const int page = entry(batch, index);
    if (static_cast<u32>(page) >= count) alarm.raise(Fault::kPage, batch, index, page);
    return page;
  }
  FOVEATE_INLINE int slot(int batch, u32 key) const {
    const KeyPlace at = place(batch, key);
    return static_cast<int>(at.page * size + at.row);
  }
};

}  // namespace foveate
