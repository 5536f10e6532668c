#pragma once

#include <string>

namespace torch_ext {

// CUDA's reason why this library cannot run on the current GPU, or nothing if it can.
std::string why_kernels_cannot_run();

}  // namespace torch_ext
