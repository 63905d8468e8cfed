#pragma once

#include <cstddef>
#include <memory>
#include <new>

#include "src/cpu/vector_kernels.h"

namespace foveate::cpu {

// Uninitialised memory that vectors may be loaded from.
template <class T>
class Buffer {
 public:
  explicit Buffer(std::size_t count)
      : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {}

  T* data() const { return data_.get(); }
  T& operator[](std::size_t index) const { return data()[index]; }

 private:
  static constexpr std::align_val_t kAlignment{kVectorAlignment};
  struct Free {
    void operator()(T* memory) const { ::operator delete(memory, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
};

}  // namespace foveate::cpu
