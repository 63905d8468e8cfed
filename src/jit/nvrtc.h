// NVIDIA's run-time compiler. It needs no GPU.
#pragma once

#include <string>
#include <vector>

#include "src/jit/binary.h"

namespace foveate::jit {

std::vector<std::string> nvrtc_options(const std::string& arch);

// The source may include any embedded header.
Binary run_nvrtc(const std::string& source, const std::vector<std::string>& options);

}  // namespace foveate::jit
