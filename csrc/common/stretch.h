// What plans must know of the stretches of common/cuda/stretch.cuh.
#pragma once

#include "common/base.h"

namespace torch_ext {

// Of shared memory, wherever the stretch starts.
HOST_DEVICE constexpr int64_t stretch_bytes(int64_t elements, int element_bytes) {
  return round_up(elements * element_bytes, 16) + 16;
}

// A thread's adjacent elements. They span an odd number of words, so that the threads of a warp
// fall in different banks.
HOST_DEVICE constexpr int stretch_columns(int element_bytes) {
  return element_bytes == 2 ? 18 : 17;
}

}  // namespace torch_ext
