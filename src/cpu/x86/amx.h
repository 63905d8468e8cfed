#pragma once

#include "src/cpu/pair_kernels.h"

namespace foveate::cpu::amx {

// Whether the processor has AMX for bf16, and Linux lets this process use it.
bool request();

void acquire();
void release();
void multiply(const PairProduct& product);

}  // namespace foveate::cpu::amx
