// Shared libraries opened at run time, so that Foveate builds and loads without CUDA.
#pragma once

#include <dlfcn.h>

#include <stdexcept>

#include "src/common/text.h"

namespace foveate::jit {

template <class Signature>
Signature* find_symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) {
    throw std::runtime_error(
        concat("the installed CUDA has no ", name, ": version 12 or later is needed"));
  }
  return reinterpret_cast<Signature*>(symbol);
}

}  // namespace foveate::jit
