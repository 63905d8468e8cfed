// NVIDIA's run-time compiler. It needs no GPU.
#pragma once

#include <string>
#include <vector>

#include "src/jit/binary.h"

namespace foveate::jit {

// The major versions to look for, in order. 0 stands for no wish, and for no driver. One that the
// driver cannot load comes last: it still serves to compile for a card that is not there.
std::vector<int> nvrtc_majors(int wanted, int driver);

// Throws if the driver could not load what is compiled.
void check_nvrtc_suits_driver();

// The compute capabilities that it compiles for, such as 86 for 8.6.
std::vector<int> nvrtc_capabilities();

// Which of those to compile a card's code for, or 0 if none will do. A card also runs the code of
// the first card of its major version.
int capability_for(int card, const std::vector<int>& known);

std::vector<std::string> nvrtc_options(const std::string& arch);

// The source may include any embedded header.
Binary run_nvrtc(const std::string& source, const std::vector<std::string>& options);

}  // namespace foveate::jit
