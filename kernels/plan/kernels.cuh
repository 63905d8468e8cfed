// The planner. The generated source defines Mask in namespace `instance`, and then includes this.
#pragma once

#include "kernels/plan/classify.cuh"
#include "kernels/plan/refine.cuh"
