// What the generated part of a decoding kernel is written with.
#pragma once

#include "kernels/params/decode.h"
#include "kernels/plan/bounds.cuh"
