// From source to a module, through the caches in memory and on disk.
#pragma once

#include <string>
#include <vector>

#include "src/jit/binary.h"

namespace foveate::jit {

// Threads that ask for the same source share one compilation. The result lives for good.
const Binary& compile(const std::string& source, const std::string& arch,
                      const std::vector<std::string>& flags = {});

// `device` must be current.
void* module_of(const Binary& binary, int device);

}  // namespace foveate::jit
