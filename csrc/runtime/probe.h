#pragma once

#include <string>

namespace torch_ext {

int gpu_count();

// CUDA's reason why this library cannot run on the current GPU, or nothing if it can.
std::string why_kernels_cannot_run();

// The index of the GPU whose memory holds an address, or -1.
int gpu_holding(const void* address);

}  // namespace torch_ext
