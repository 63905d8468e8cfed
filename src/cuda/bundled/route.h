#pragma once

#include "src/cuda/selected.h"

namespace foveate::cuda::bundled {

// Selected attention with large blocks, through Hopper's main loops.
const SelectedRoute& route();

}  // namespace foveate::cuda::bundled
