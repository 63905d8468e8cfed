// A launch's scratch memory: laid out when it is prepared, and taken in one piece when it runs,
// since each allocation costs the host as much as a launch.
#pragma once

#include <cstddef>

#include "kernels/base.h"

namespace foveate::cuda {

template <class T>
struct Room {
  std::size_t offset = 0, count = 0;
};

class ScratchLayout {
 public:
  template <class T>
  Room<T> reserve(std::size_t count) {
    constexpr std::size_t kAlignment = 256;
    const std::size_t offset = round_up(bytes_, kAlignment);
    if (count > 0) bytes_ = offset + count * sizeof(T);
    return {offset, count};
  }
  std::size_t bytes() const { return bytes_; }

 private:
  std::size_t bytes_ = 0;
};

class Scratch {
 public:
  explicit Scratch(std::byte* memory) : memory_(memory) {}

  // Null if the room is empty.
  template <class T>
  T* operator[](Room<T> room) const {
    return room.count > 0 ? reinterpret_cast<T*>(memory_ + room.offset) : nullptr;
  }

 private:
  std::byte* memory_;
};

}  // namespace foveate::cuda
